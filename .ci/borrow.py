"""Set up this virtual environment on top of another, so that torch is installed and the kernels are built only once.

Usage: borrow.py OTHER ITS_EXTRAS [EXTRA ...]. This one's own packages come first, and none is added to the other.
If the other does not exist, pip installs everything here.
"""

import configparser
import subprocess
import sys
import sysconfig
from pathlib import Path

other, its_extras, *extras = sys.argv[1:]
own_packages = Path(sysconfig.get_path("purelib"))
other_packages = Path(other).resolve() / own_packages.relative_to(sys.prefix)
if other_packages.exists():
    (own_packages / "borrowed.pth").write_text(f"import site; site.addsitedir({str(other_packages)!r})\n")
    setup = configparser.ConfigParser()
    setup.read("setup.cfg")
    wanted = [line for extra in extras for line in setup["options.extras_require"][extra].split()]
else:
    wanted = ["-e", f".[{','.join([its_extras, *extras])}]"]
if wanted:
    subprocess.run([sys.executable, "-I", "-m", "pip", "install", "-q", "-c", "constraints.txt", *wanted], check=True)
