"""The page's speed on WebAssembly against that of qsample 0.2's page, which copies the cache at each step.

python -m tests.examples.measure BUNDLE FOLDER_OF_THAT_PAGE
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

from tests.examples.browser import drive, serve
from tests.examples.cases import EXAMPLES

TOKENS = 32
# No two start alike, so none is found in the cache. The first only warms the pages up.
PROMPTS = ["Long ago", "Once upon a time", "The history of tea", "In the morning we", "A good recipe for", "My town is"]


def main(bundle, released):
    sites = [(EXAMPLES / "web", Path(bundle)), (Path(released), Path(bundle))]
    with tempfile.TemporaryDirectory() as folder, serve(Path(folder), sites) as (current, released):
        _, *rounds = drive("measure.mjs", 900, current=current, released=released, prompts=PROMPTS, tokens=TOKENS)
    assert all(each["current"]["ids"] == each["released"]["ids"] for each in rounds), "the pages' tokens differ"
    for page in ("current", "released"):
        rate = median(len(each[page]["ids"].split()) / each[page]["seconds"] for each in rounds)
        print(f"{page}: {rate:.1f} tokens/s")
    ratios = [each["released"]["seconds"] / each["current"]["seconds"] for each in rounds]
    print(f"{median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
