"""What the benchmarks of whole training steps share."""

from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

import seqtrain


def training_settings(*overrides: str) -> Any:
    with initialize_config_dir(str(Path(seqtrain.__file__).parent / "conf"), version_base="1.3"):
        return OmegaConf.to_container(compose("train", ["run_dir=unused", *overrides]), resolve=True)
