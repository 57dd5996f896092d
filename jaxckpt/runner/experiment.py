"""What the runner needs to know about a training program."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, TypeVar

from ml_collections import ConfigDict

State = TypeVar("State")


class Experiment(abc.ABC, Generic[State]):
    """A training program: build the state, take a step, evaluate.

    A run resumes exactly if `step` depends only on the state, the step number, the seed and the
    configuration. So keep random keys and data iterators in the state, or derive them from the
    step number. Every host calls every method, in the same order.

    Raise `absl.app.UsageError` for bad input, and the runner ends with that one line.
    """

    #: `True`, or the names of the subtrees that carry `pmap`'s device axis.
    replicated: ClassVar[bool | Sequence[str]] = False
    #: The result of `evaluate` that picks the best step, and whether it should be low or high.
    best_metric: ClassVar[str | None] = None
    best_mode: ClassVar[Literal["min", "max"]] = "min"
    #: The defaults of `--max_steps` and `--eval_interval`.
    default_max_steps: ClassVar[int] = 1000
    default_eval_interval: ClassVar[int] = 1000
    #: Fields of the configuration that get a flag of their own, with its help: `--data` for
    #: `--config.data`.
    config_flags: ClassVar[Mapping[str, str]] = {}

    _poll: Callable[[], None] | None = None

    def __init__(self, config: ConfigDict, *, seed: int, max_steps: int) -> None:
        self.config = config
        self.seed = seed
        self.max_steps = max_steps

    @staticmethod
    def default_config() -> ConfigDict:
        """The settings that `--config` may change, with their defaults."""
        return ConfigDict()

    @abc.abstractmethod
    def init(self) -> State:
        """Builds the state of a new run. It is also the template for a resume."""

    @abc.abstractmethod
    def step(self, state: State, step: int) -> tuple[State, Mapping[str, Any]]:
        """Makes the update that follows `step` finished ones, and returns numbers to log.

        The state may be donated or changed in place. Leave the numbers on the devices: they are
        fetched only to be logged or saved, and a device axis is averaged.
        """

    def evaluate(self, state: State) -> Mapping[str, Any]:
        """Returns numbers that judge the state. It must leave the state as it is."""
        return {}

    def pictures(self, state: State) -> Mapping[str, Any]:
        """Returns named batches of images, `(n, height, width, channels)`, at each evaluation.

        They are uint8, or floats from 0 to 1. Each batch is written as one PNG grid.
        """
        return {}

    def warm_start(self, state: State, load: Callable[..., Any]) -> State:
        """Fills a new state from `--init_from`. By default, all of it.

        `load(like, **options)` takes the options of `jaxckpt.load`, such as `skip` and `only`.
        """
        loaded: State = load(state)
        return loaded

    def stop_if_preempted(self) -> None:
        """Call this now and then in a long `evaluate`, on every host, to make way for a save."""
        if self._poll is not None:
            self._poll()
