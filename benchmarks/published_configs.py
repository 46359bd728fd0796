"""How many published configs run natively, fall back to transformers, or are refused. No weights are read.

The folder holds `NAME_config.json` files, and for some `NAME_hf_quant_config.json`, as NVIDIA's aiconfigurator does.
"""

import argparse
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

from draftwire.engine.models.families import parse_config
from draftwire.engine.runners.transformers.module import read_config
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.settings import UnsupportedError
from draftwire.errors import ConfigError

_FILES = ("config.json", "hf_quant_config.json")


def verdict(folder: Path) -> tuple[str, str]:
    """What `--runner auto` does with the model, and why."""
    try:
        files = ModelFiles(str(folder))
        try:
            parse_config(files.config)
        except UnsupportedError as error:
            files.require_plain("transformers", str(error))
            read_config(files)
            return "through transformers", str(error)
    except ConfigError as error:
        return "refused", str(error)
    return "native", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    source = parser.parse_args().folder
    names = {path.name.removesuffix("_config.json").removesuffix("_hf_quant") for path in source.glob("*_config.json")}
    verdicts = defaultdict(list)
    for name in sorted(name for name in names if (source / f"{name}_config.json").exists()):
        with tempfile.TemporaryDirectory() as folder:
            for file in _FILES:
                if (source / f"{name}_{file}").exists():
                    shutil.copy(source / f"{name}_{file}", Path(folder, file))
            kind, cause = verdict(Path(folder))
            verdicts[kind].append(f"  {name} {cause.replace(folder, '').partition(';')[0]}")
    for kind, models in sorted(verdicts.items()):
        print(f"{kind}: {len(models)}", *models, sep="\n")


if __name__ == "__main__":
    main()
