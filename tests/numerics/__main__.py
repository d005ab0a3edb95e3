"""Records the bits again. It refuses to change a recorded case unless NUMERICS_VERSION has been raised."""

import sys
import tempfile
from pathlib import Path

from pd.backends.numerics import NUMERICS_VERSION
from tests.numerics.cases import CASES, compute
from tests.numerics.recording import RECORDED, VersionNotRaised, write_recording

with tempfile.TemporaryDirectory() as scratch:
    cases = {name: compute(case, Path(tempfile.mkdtemp(dir=scratch)), Path(scratch)) for name, case in CASES.items()}
try:
    write_recording(RECORDED, NUMERICS_VERSION, cases)
except VersionNotRaised as error:
    sys.exit(str(error))
print(f"recorded {len(cases)} cases for numerics version {NUMERICS_VERSION}")
