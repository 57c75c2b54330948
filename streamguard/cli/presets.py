"""`streamguard presets`."""

import sys
from typing import Annotated

from typer import Argument

from streamguard.cli import display


def presets(
    name: Annotated[
        str | None, Argument(metavar="[NAME|FILE]", help="The preset or anonymization system to print in full.")
    ] = None,
) -> None:
    """List the presets and anonymization systems, or print one as YAML to use as a template."""
    if name:
        _print_yaml(name)
    else:
        _print_listing()


def _print_yaml(name: str) -> None:
    import yaml

    from streamguard.config.preset import load_preset
    from streamguard.config.system import list_builtin_systems, load_system

    settings = load_system(name) if name in list_builtin_systems() else load_preset(name)
    values = settings.model_dump(mode="json", exclude={"name"}, exclude_none=True)
    # A YAML file is read as UTF-8 in every locale.
    sys.stdout.buffer.write(yaml.safe_dump(values, sort_keys=False, allow_unicode=True, encoding="utf-8"))


def _print_listing() -> None:
    from streamguard.config.preset import DEFAULT_PRESET, list_builtin_presets, load_preset
    from streamguard.config.system import DEFAULT_SYSTEM, list_builtin_systems, load_system

    preset_rows = [
        [_format_name(preset.name, DEFAULT_PRESET), ", ".join(preset.encoders), preset.description]
        for preset in map(load_preset, list_builtin_presets())
    ]
    system_rows = [
        [_format_name(system.name, DEFAULT_SYSTEM), system.description]
        for system in map(load_system, list_builtin_systems())
    ]
    display.print_table(["preset", "encoders", "use"], preset_rows)
    display.print_result("")
    display.print_table(["anonymization system", "what it preserves"], system_rows)


def _format_name(name: str, default_name: str) -> str:
    return f"{name} (default)" if name == default_name else name
