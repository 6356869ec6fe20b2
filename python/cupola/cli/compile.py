"""`cupola compile`: from a model's file to an engine's."""

import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

import cupola
from cupola.base.text import format_bytes
from cupola.cli import outputs, signature
from cupola.cli.outcome import Outcome, Status, say
from cupola.errors import EngineFileError, InputError
from cupola.report import tables
from cupola.runtime import formats
from cupola.runtime.formats import Kind


def run(arguments: Namespace) -> Outcome:
    if (kind := formats.kind_of(arguments.file)) not in formats.MODELS:
        raise EngineFileError(formats.explain(arguments.file, kind))
    output = _output_for(arguments.file, arguments.output)
    if not arguments.dry_run:
        outputs.check([output], [arguments.file], Kind.ENGINE)
        outputs.check([arguments.trace], [arguments.file, output])
    if arguments.trace and (arguments.no_verify or arguments.dry_run):
        raise InputError("--trace needs the times that --no-verify and --dry-run leave out")

    from cupola import coverage  # These import PyTorch, for which a mistake should not wait.
    from cupola.cli import models

    options = models.build_options(arguments)
    target = options["target"] or ("cpu" if arguments.dry_run else None)
    model = models.read(arguments, kind, models.choose_device(arguments.device, target))
    if arguments.dry_run:
        chosen = {name: options[name] for name in coverage.OPTIONS}
        found = coverage.of(model.source, model.args, model.kwargs, **chosen)
        fails = arguments.no_fallback and found.fallbacks
        return Outcome(asdict(found), [str(found)], Status.UNSUPPORTED if fails else Status.OK)

    verify = not arguments.no_verify
    compiled = cupola.compile(
        model.source,
        model.args,
        model.kwargs,
        calibration=model.calibration,
        verify=verify,
        **options,
    )
    cupola.save(compiled, output)
    if arguments.trace and compiled.report.profile is None:
        say(f"{arguments.trace} is not written, as the engine could not be timed here.")
    else:
        outputs.write_trace(arguments.trace, compiled.report)
    described = signature.describe(compiled._executor.interface, compiled._executor.engines)
    size = output.stat().st_size
    data = {"file": str(output), "bytes": size, "signature": described}
    return Outcome(
        data | {"report": json.loads(compiled.report.to_json())},
        [
            signature.table(described),
            tables.render(compiled.report, every_kernel=arguments.kernels),
            f"Wrote {output} ({format_bytes(size)}).",
        ],
    )


def _output_for(model: Path, given: Path | None) -> Path:
    default = model.with_suffix(".cupola")
    output = default if given is None else given / default.name if given.is_dir() else given
    if output.exists() and not output.is_file():  # Saving would rename a file over it.
        raise InputError(f"cannot write {output}: it is no regular file")
    return output
