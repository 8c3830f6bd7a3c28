"""The command group. Each command's module is imported only to run it, so `--help` is quick."""

import importlib
import logging
from typing import Any

import click

_COMMANDS = {
    "train": ("train", "Train a policy on a Gymnasium environment."),
    "play": ("play", "Evaluate a trained policy, and optionally film it."),
    "top": ("top", "Watch a running collector or Pipeline."),
    "collector": ("components", "Run the collector of a spec."),
    "worker": ("components", "Run one worker of a spec."),
    "enricher": ("components", "Run one enricher of a spec."),
}


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> Any:
        if name not in _COMMANDS:
            return None
        return getattr(importlib.import_module(f"pipeline.cli.{_COMMANDS[name][0]}"), name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        from pipeline.data.errors import WorkerError

        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, MemoryError, ImportError, WorkerError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="rl-pipeline")
def main() -> None:
    """The DataLoader of reinforcement learning."""
    logging.basicConfig(format="%(name)s: %(message)s")
