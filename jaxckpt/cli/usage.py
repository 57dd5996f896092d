"""Each command's arguments, help and example. Parsing them imports no command."""

import argparse
import textwrap
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import jaxckpt
from jaxckpt.cli import arguments
from jaxckpt.cli.terminal import UsageError
from jaxckpt.text import parse_size, printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        from jaxckpt.redaction import redact_text  # Here, so that `--help` starts sooner.

        message = redact_text(message)  # It may quote the arguments.
        try:
            super().error(printable(message))
        except SystemExit as stop:
            raise stop from UsageError(message)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="jaxckpt",
        description="Inspects, converts and tidies checkpoints: jaxckpt's own and other tools'.",
        epilog=_epilog(
            "Exit status: 0 when all is well, 1 for damage or a difference, 2 for bad usage or "
            "input, or a confirmation that is lacking.",
            "ls runs/a",
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"jaxckpt {jaxckpt.__version__}")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_arguments, summary, example, details) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=_epilog(details, f"{name} {example}"),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        add_arguments(command)
        command.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object"
        )
        command.add_argument(
            "--storage",
            choices=["auto", "local", "gfile", "obstore"],
            default="auto",
            help="the back end, if not the one that each path implies",
        )
    return parser


def _epilog(details: str, example: str) -> str:
    paragraphs = [textwrap.fill(each, 78, break_on_hyphens=False) for each in details.splitlines()]
    return "\n\n".join([*paragraphs, f"example:\n  jaxckpt {example}"])


def _ls(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=arguments.path, metavar="DIR", help="a run's folder, or a folder of runs"
    )


def _show(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=arguments.path, metavar="PATH", help="a checkpoint, or a run's folder"
    )
    arguments.step_flag(parser)
    arguments.only_flags(parser)
    arguments.flag(
        parser,
        "stats",
        action="store_true",
        help="read the arrays, and add their ranges and counts of NaN and infinity",
    )


def _verify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=arguments.path, metavar="PATH", help="a checkpoint, or a run's folder"
    )
    arguments.flag(
        parser, "step", type=arguments.step, help='check only this step: a number or "best"'
    )


def _diff(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a", type=arguments.path, metavar="A", help="a checkpoint, or a run's folder"
    )
    parser.add_argument("b", type=arguments.path, metavar="B", help="another, in any format")
    arguments.step_flag(parser, "step", "both A and B")
    arguments.step_flag(parser, "step_a", "A")
    arguments.step_flag(parser, "step_b", "B")
    arguments.only_flags(parser)
    arguments.flag(
        parser,
        "atol",
        type=arguments.tolerance,
        default=0,
        help="numbers that differ by no more than this count as equal",
    )


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        type=arguments.path,
        metavar="SRC",
        help="a checkpoint in any format, or a run's folder",
    )
    parser.add_argument(
        "destination",
        type=arguments.path,
        metavar="DST",
        help="the file or folder to write; with a trailing slash, always a folder",
    )
    arguments.step_flag(parser)
    arguments.flag(
        parser,
        "all_steps",
        action="store_true",
        help="convert each step of the run SRC into the folder DST; it can be run again",
    )
    _output_flags(parser)


def _average(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        type=arguments.path,
        metavar="SRC",
        help="checkpoints in any format, in order; or one run's folder, for all its steps",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=arguments.path,
        metavar="DST",
        help="the file or folder to write; with a trailing slash, always a folder",
    )
    arguments.flag(
        parser,
        "decay",
        type=arguments.fraction,
        help="an EMA with this decay, and not the uniform mean",
    )
    arguments.flag(
        parser,
        "last",
        type=arguments.count,
        metavar="N",
        help="of one run's steps, only the newest N",
    )
    arguments.flag(
        parser,
        "step",
        type=arguments.step,
        action="append",
        default=[],
        help='take this step of each run: a number or "best" (may be repeated)',
    )
    _output_flags(parser)


def _ema(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        nargs="?",
        type=arguments.path,
        metavar="DIR",
        help="the folder of the epoch=E-step=S.ckpt folders, which also gets the results (default: "
        "./)",
    )
    arguments.flag(
        parser, "output_path", type=arguments.path, metavar="DIR", help="the same as DIR"
    )
    arguments.flag(
        parser, "gamma", type=arguments.fraction, default=0.9, help="the decay (default: 0.9)"
    )


def _rewind(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=arguments.path, metavar="DIR", help="a run's folder; stop its job first"
    )
    parser.add_argument(
        "step",
        type=arguments.step,
        metavar="STEP",
        help='the step to go on from: a number or "best"',
    )
    parser.add_argument("-y", "--yes", action="store_true", help="act without asking")


def _pin(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=arguments.path, metavar="DIR", help="a run's folder; its job may run on"
    )
    parser.add_argument("step", type=arguments.step, metavar="STEP", help='a number or "best"')


def _prune(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=arguments.path, metavar="DIR", help="a run's folder")
    arguments.flag(
        parser,
        "keep_last",
        type=arguments.count,
        metavar="N",
        help="also delete finished steps: all but the newest N, the best, the last healthy one, "
        "pinned ones and those of --keep_every_steps",
    )
    arguments.flag(
        parser,
        "keep_best",
        type=arguments.count_or_zero,
        metavar="N",
        help="with --keep_last: keep the best N by the run's own rule (default: 1)",
    )
    arguments.flag(
        parser,
        "keep_every_steps",
        type=arguments.count,
        metavar="N",
        help="with --keep_last: keep the first step at or after each multiple of N",
    )
    arguments.flag(
        parser,
        "unfinished",
        action="store_true",
        help="no job is running: also delete unfinished saves from the newest step on",
    )
    parser.add_argument("-y", "--yes", action="store_true", help="act without asking")


def _plot(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=arguments.path, metavar="DIR", help="a run's folder")
    parser.add_argument(
        "-o",
        "--output",
        type=arguments.path,
        metavar="FILE",
        help="a .png or .svg file (default: the name of DIR and .png, in the current folder)",
    )
    arguments.flag(parser, "overwrite", action="store_true", help="replace FILE")


def _output_flags(parser: argparse.ArgumentParser) -> None:
    arguments.flag(
        parser,
        "to",
        type=str.lower,
        choices=["jaxckpt", "orbax", "safetensors"],
        metavar="FORMAT",
        help="jaxckpt, orbax or safetensors (default: safetensors if DST ends in .safetensors or "
        "there is a --max_file_size, else jaxckpt)",
    )
    arguments.only_flags(parser)
    arguments.flag(
        parser,
        "rename",
        type=arguments.rule,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="move a subtree, before --only and --skip apply (may be repeated)",
    )
    arguments.flag(
        parser,
        "dtype",
        help="for the floating-point arrays, such as bfloat16",
    )
    arguments.flag(
        parser,
        "max_file_size",
        type=arguments.parsed_by(parse_size),
        metavar="SIZE",
        help="write a sharded safetensors set with its index, such as 5GB",
    )
    arguments.flag(
        parser,
        "separator",
        default="/",
        metavar="TEXT",
        help="between the keys of a name in safetensors; . gives PyTorch's names (default: /)",
    )
    arguments.flag(
        parser,
        "metadata",
        type=arguments.entry,
        action="append",
        default=[],
        metavar="KEY=TEXT",
        help="for the header of safetensors (default: format=pt; may be repeated)",
    )
    arguments.flag(
        parser, "nnx", action="store_true", help="for Orbax: store each array as an NNX variable"
    )
    arguments.flag(parser, "overwrite", action="store_true", help="replace a checkpoint at DST")


class _Command(NamedTuple):
    add_arguments: Callable[[argparse.ArgumentParser], None]
    summary: str
    example: str
    details: str = ""
    """A paragraph on each line."""


COMMANDS = {
    "ls": _Command(
        _ls,
        "list a run's steps, or the runs in a folder",
        "runs/a",
        "The size is that of a step's files. The best step goes by the rule that the run recorded. "
        "A folder with no step of jaxckpt's lists its runs and other tools' checkpoints.",
    ),
    "show": _Command(
        _show,
        "list a checkpoint's leaves, with their shapes, dtypes and sizes",
        "runs/a --step best --only params --stats",
        "The names are those that --only, --skip and --rename take. The range of --stats is that "
        "of the finite values.",
    ),
    "verify": _Command(
        _verify,
        "check every byte of a checkpoint, or of every step of a run",
        "runs/a",
        'It can run beside the job: a step pruned meanwhile is "gone", which is not damage.',
    ),
    "diff": _Command(
        _diff,
        "compare two checkpoints, leaf by leaf",
        "runs/a runs/a --step_a 10 --step_b 30 --only params",
        '"largest" is the largest absolute difference, and "values" is how many differ. NaN equals '
        "NaN, and is infinitely far from any number. Metrics, metadata and the contents of pickled "
        "objects are not compared.",
    ),
    "convert": _Command(
        _convert,
        "write a checkpoint, or a part of it, in another format",
        "runs/a model.safetensors --only params --dtype bfloat16",
        "jaxckpt keeps all values, metrics and metadata, and pickled objects if the whole "
        "checkpoint goes to a folder. A folder named step_NNNNNNNN is that step of the run around "
        "it.\n"
        "In safetensors, the keys are the leaf names below --only. Python numbers become arrays "
        "with no axes, text goes into the header, and PRNG keys become their uint32 data. A dtype "
        "that the format lacks, such as int4, is an error.\n"
        "In Orbax, classes become dicts and lists. An empty array is an error, and so are two "
        "names that Orbax would mix up, such as a.b and a/b. An export to a bucket goes through a "
        "temporary folder, and cannot overwrite.",
    ),
    "average": _Command(
        _average,
        "write the mean or the EMA of checkpoints",
        "runs/a --last 5 --only params -o mean.safetensors",
        "With --decay, the first checkpoint is the start, and each later one gives ema * decay + "
        "weights * (1 - decay). Leaves that are not floats come from the last checkpoint.",
    ),
    "ema": _Command(
        _ema,
        "write the EMA over a Lightning and DeepSpeed run",
        "runs/unet --gamma 0.9",
        "It reads each epoch=E-step=S.ckpt/checkpoint/mp_rank_00_model_states.pt in numeric order, "
        "and after each writes epoch=E-step=S-ema.safetensors, in place of an earlier one.\n"
        'The weights are under "module", then "state_dict", where those keys exist. A leading '
        '"_forward_module.", then "unet.", is cut from each name, and only the names in the '
        "file's trainable_param_names are kept. In float32, the first checkpoint is the start, and "
        "then ema = ema * gamma + weights * (1 - gamma).",
    ),
    "rewind": _Command(
        _rewind,
        "set aside the steps after one, so that the run goes on from it",
        "runs/a 20",
        "Their files stay until `jaxckpt prune`.",
    ),
    "pin": _Command(_pin, "keep a step, whatever the job's rules and `prune` say", "runs/a best"),
    "unpin": _Command(_pin, "let a pinned step be deleted again", "runs/a 20"),
    "prune": _Command(
        _prune,
        "delete steps that are set aside, unfinished or no longer wanted",
        "runs/a --keep_last 2 --keep_every_steps 10000",
        "Without flags, it deletes steps that were rewound or set aside as damaged, and unfinished "
        "saves below the newest step. It never deletes weights whose manifest is missing.",
    ),
    "plot": _Command(
        _plot,
        "draw a run's metrics, with its kept steps and its resumes",
        "runs/a --output curves.svg",
        "The curves come from metrics.jsonl and metrics-eval.jsonl; without the first, from the "
        "metrics that the kept steps were saved with. eval/loss shares a panel with loss.",
    ),
}
"""Each is run by the module of its name."""
