"""What the user typed, as opposed to what the configuration files filled in."""

import shlex

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode

from seqtrain.training.settings import leaves


def typed_settings() -> list[str]:
    """The dotted names on the command line."""
    overrides = HydraConfig.get().overrides.task if HydraConfig.initialized() else []
    parsed = OverridesParser.create().parse_overrides(list(overrides))
    return [name for name, _ in leaves({override.key_or_group: override.value() for override in parsed})]


def sweep_job_command(run_dir: str) -> str | None:
    """In a sweep, the command that runs this job alone."""
    if not HydraConfig.initialized() or (hydra := HydraConfig.get()).mode != RunMode.MULTIRUN:
        return None
    settings = [setting for setting in hydra.overrides.task if not setting.startswith("run_dir=")]
    folders = [source.path for source in hydra.runtime.config_sources if source.provider == "command-line"]
    flags = [f"--config-dir={folder}" for folder in folders]
    return shlex.join(["seqtrain", str(hydra.job.config_name), *settings, f"run_dir={run_dir}", *flags])
