import json
from datetime import datetime

import pytest

from pd.bench.traces import TraceRequest, read_trace
from pd.errors import StartupError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-03-30 23:59:58.2500000,120,7\n2024-03-31 00:00:01.5000000,1313,45\n"
AZURE_REQUESTS = [TraceRequest(0, 120, 7), TraceRequest(3.25, 1313, 45)]

LINES = [
    {"timestamp": 500, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]},
    {"timestamp": 2000, "input_length": 512, "output_length": 9, "hash_ids": [0]},
]
MOONCAKE = "".join(json.dumps(line) + "\n" for line in LINES)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "trace").write_bytes(text.encode(encoding))
        return read_trace(tmp_path / "trace")

    return read


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        AZURE.replace(",", ";").replace(".", ","),
        AZURE.replace(",", "\t").replace("1313", "1,313"),
        AZURE.replace(",", " | "),
        "sep=;\n" + AZURE.replace(",", ";"),
        "\ufeff" + AZURE.replace("\n", "\r\n"),
        'My "trace, March\n\n' + AZURE.replace("\n", "\n,,\n\n"),
        AZURE.replace("TIMESTAMP,ContextTokens", '"Timestamp", context_tokens').replace("120", "120.0"),
        HEADER + "".join(reversed(AZURE.splitlines(keepends=True)[1:])),
        ",GeneratedTokens,ContextTokens,TIMESTAMP\n0,7,120,2024-01-01T00:00:00Z\n1,45,1313,2024-01-01T02:00:03.25+02:00",
    ],
)
def test_an_azure_trace_reads_the_same_however_it_was_saved(read, text):
    assert read(text) == read(text.removeprefix("\ufeff")) == AZURE_REQUESTS


def test_a_trace_in_utf_16_is_refused_with_the_remedy(read):
    with pytest.raises(StartupError, match=r"is not UTF-8.*UTF-16.*save it as UTF-8"):
        read(AZURE, "utf-16")


@pytest.mark.parametrize(
    "form",
    [
        "%m/%d/%Y %I:%M:%S.%f %p",
        "%d.%m.%Y %H:%M:%S,%f",
        "%d/%m/%y %H:%M:%S.%f",
        "%Y/%m/%d %H:%M:%S.%f UTC",
        "%d-%b-%Y %H:%M:%S.%f",
        "%A, %B %d, %Y %H:%M:%S.%f",
        "%a %b %d %H:%M:%S.%f %Y",
        "%b %d,%Y %H:%M:%S.%f",
    ],
)
def test_dates_may_be_spelled_in_other_ways(read, form):
    first, second = datetime(2024, 3, 30, 23, 59, 58, 250_000), datetime(2024, 3, 31, 0, 0, 1, 500_000)
    assert read(f'{HEADER}"{first:{form}}",120,7\n"{second:{form}}",1313,45') == AZURE_REQUESTS


def test_an_offset_after_utc_is_ahead_of_it(read):
    text = HEADER + "2024-01-01 00:00:00 UTC,120,7\n2024-01-01 02:00:03.25 UTC+02:00,1313,45"
    assert read(text) == AZURE_REQUESTS


def test_the_month_comes_first_after_the_year(read):
    assert read(HEADER + "2024-01-02 23:59:58.25,120,7\n2024-01-03 00:00:01.5,1313,45") == AZURE_REQUESTS


def test_the_order_of_day_and_month_need_not_be_known_within_one_day(read):
    assert read(HEADER + "01/02/2024 10:00:00,120,7\n01/02/2024 10:00:03.25,1313,45") == AZURE_REQUESTS


@pytest.mark.parametrize(
    "text",
    [
        MOONCAKE,
        "\ufeffMy trace\r\n\r\n" + MOONCAKE.replace("\n", "\r\n\r\n"),
        json.dumps(LINES, indent=2),
        MOONCAKE.replace("600", '"600"').replace("512", "512.0"),
    ],
)
def test_a_mooncake_trace_reads_the_same_however_it_was_saved(read, text):
    assert read(text) == [TraceRequest(0, 600, 5, (0, 1)), TraceRequest(1.5, 512, 9, (0,))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "has no requests"),
        (HEADER, "has no requests"),
        ("\nwhen,in,out\n", "line 2: expected the header"),
        (AZURE + "\n2024-03-31 00:00:02,5\n", "line 5: it has 2 fields"),
        (AZURE.replace("1313", "1,313"), "line 3: it has 4 fields"),
        (AZURE.replace("1313", "2.000"), "line 3: ContextTokens is 2.000, which may be 2 or 2000"),
        (AZURE.replace("45", "4.5"), "line 3: GeneratedTokens is '4.5'"),
        (AZURE.replace("120", "-1"), "line 2: ContextTokens is '-1'"),
        (HEADER + "59:58.3,1,1", "line 2: TIMESTAMP is '59:58.3'"),
        (HEADER + "3/30/2024 23:59,1,1", "line 2: TIMESTAMP"),
        (HEADER + "23:59:58,1,1", "line 2: TIMESTAMP"),
        (HEADER + "March 2024 23:59:58,1,1", "line 2: TIMESTAMP"),
        (HEADER + "2024-03-30 23:59:58 CST,1,1", "line 2: TIMESTAMP"),
        (HEADER + "01/02/2024 23:59:59,1,1\n02/02/2024 00:00:01,1,1", "line 3: .* the day or the month first"),
        (HEADER + "13/02/2024 23:59:59,1,1\n02/14/2024 00:00:01,1,1", "line 3: TIMESTAMP"),
        (MOONCAKE[5:], "line 1: it is not valid JSON"),
        ("title\n" + MOONCAKE[:-5], "line 3: it is not valid JSON"),
        (MOONCAKE.replace("2000", "NaN"), "line 2: timestamp is nan"),
        (MOONCAKE.replace("[0]", "[0, 1]"), "line 2: 512 tokens are 1 blocks"),
        (MOONCAKE.replace("[0]", "[null]"), "line 2: hash_ids is not"),
        (MOONCAKE.replace("output_length", "out"), "line 1: it has no output_length"),
    ],
)
def test_a_trace_that_cannot_be_read_for_sure_gets_a_message_with_the_line(read, text, message):
    with pytest.raises(StartupError, match=message):
        read(text)
