"""The command line. Heavy imports wait until a command runs, so that help answers at once."""

import argparse
import io
import logging
import os
import pkgutil
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, cast

from seqtrain.data.errors import InputError, Stopped


class Command(NamedTuple):
    summary: str
    function: str


_COMMANDS = {
    "train": Command("train a model; with no settings, the built-in speech demo", "seqtrain.training.runs:train"),
    "evaluate": Command("score checkpoint=SOURCE on data.test=DATA", "seqtrain.training.runs:evaluate"),
    "predict": Command(
        "transcribe, translate or continue input=X with checkpoint=SOURCE", "seqtrain.training.prediction:predict"
    ),
    "export": Command("write checkpoint=SOURCE to the folder output=DIR", "seqtrain.training.export:export"),
    "build": Command("compile the ops now; report compilers, GPU and cache", "seqtrain.ops.build:build_all"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="seqtrain",
        description="Train and run sequence models on exact, fused CUDA and C++ ops.",
        epilog="Settings follow the command as key=value. `seqtrain COMMAND --help` lists them.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.summary, description=command.summary, add_help=name == "build")
    parsed, arguments = parser.parse_known_args()
    if isinstance(sys.stdout, io.TextIOWrapper):  # results are UTF-8, as the input is, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")

    try:
        if parsed.command != "build":
            _run_with_hydra(parsed.command, arguments)
        elif arguments:
            parser.error("build takes no arguments")
        else:
            _report_mistakes(lambda: pkgutil.resolve_name(_COMMANDS["build"].function)())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _run_with_hydra(name: str, arguments: list[str]) -> None:
    import hydra

    from seqtrain.overrides import as_override, check_setting, is_setting
    from seqtrain.training.setting_types import check_top_level

    command_line, conf = sys.argv, Path(__file__).parent / "conf"

    @hydra.main(config_path=str(conf), config_name=name, version_base="1.3")
    def run_job(config: Any) -> None:
        sys.argv = command_line  # Lightning starts further ranks by running it again

        def run() -> None:
            settings = _resolve(config)
            check_top_level(settings)
            try:
                pkgutil.resolve_name(_COMMANDS[name].function)(settings)
            except KeyError as error:
                if removals := " ".join(argument for argument in arguments if argument.startswith("~")):
                    raise InputError(f"the setting {error} is needed, so {removals} cannot be used") from error
                raise

        _report_mistakes(run)

    sweeping = "--multirun" in arguments or "-m" in arguments
    try:
        for argument in filter(is_setting, arguments):
            check_setting(argument, sweeping, conf)
    except InputError as error:
        sys.exit(f"seqtrain: error: {error}")
    with ExitStack() as cleanup:
        # Hydra takes settings only as one unbroken run, so they go before the flags.
        overrides = [as_override(argument, sweeping) for argument in sorted(arguments, key=is_setting, reverse=True)]
        if sweeping:  # Hydra insists on a folder of its own, but each job's settings are in its run_dir
            scratch = cleanup.enter_context(tempfile.TemporaryDirectory())
            overrides.insert(0, f'hydra.sweep.dir="{scratch}"')
        cleanup.callback(setattr, sys, "argv", command_line)
        sys.argv = [f"seqtrain {name}", *overrides]
        run_job()


def _resolve(config: Any) -> dict[str, Any]:
    """The job's settings as plain data, which a checkpoint can hold."""
    from hydra.core.hydra_config import HydraConfig
    from hydra.types import RunMode
    from omegaconf import OmegaConf
    from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

    try:
        if "run_dir" in config:
            if not config.run_dir:
                raise InputError("run_dir must name a folder")
            job = HydraConfig.get()
            subfolder = str(job.job.num) if job.mode == RunMode.MULTIRUN else ""
            if subfolder:
                logging.getLogger("seqtrain").info("Job %s: %s", subfolder, " ".join(job.overrides.task))
            config.run_dir = str(Path(str(config.run_dir)).expanduser() / subfolder)
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise InputError(f"a setting is missing: add {error.full_key}=... to the command") from error
    except OmegaConfBaseException as error:
        raise InputError(str(error)) from error


def _report_mistakes(run: Callable[[], object]) -> None:
    """Log to standard error, and end with a message where the fault lies with the input or the machine."""
    from seqtrain.ops.jit import BuildError

    logger = logging.getLogger("seqtrain")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    try:
        run()
    except BrokenPipeError:  # as in `seqtrain predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except Stopped as stop:
        print(f"seqtrain: {stop}", file=sys.stderr)
        sys.exit(stop.status)
    except (InputError, BuildError, OSError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        sys.exit(f"seqtrain: error: {error}")
