import io

from pd.launch.agent.logs import LogFollower, copy_to_log


def write(directory, numbers):
    copy_to_log(io.BytesIO(b"".join(b"line %04d\n" % number for number in numbers)), directory / "decode-0.log", 1000)


def lines(numbers):
    return [("decode-0", f"line {number:04}") for number in numbers]


def test_a_log_stays_within_two_files_and_keeps_the_latest(tmp_path):
    write(tmp_path, range(1000))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["decode-0.log", "decode-0.log.1"]
    assert all(path.stat().st_size <= 1000 for path in tmp_path.iterdir())
    assert (tmp_path / "decode-0.log").read_text().endswith("line 0999\n")


def test_a_follower_misses_no_line_across_rotations(tmp_path):
    follower, seen = LogFollower(tmp_path, past_bytes=0), []
    for start in range(0, 350, 70):
        write(tmp_path, range(start, start + 70))
        seen += follower.new_lines()
    assert seen == lines(range(350))


def test_a_follower_begins_with_whole_lines_of_the_past(tmp_path):
    write(tmp_path, range(50))
    assert list(LogFollower(tmp_path, past_bytes=25).new_lines()) == lines([48, 49])
    assert list(LogFollower(tmp_path, past_bytes=0).new_lines()) == []
