"""What the runner needs to know about a training program."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, TypeVar

from ml_collections import ConfigDict

State = TypeVar("State")


class Experiment(abc.ABC, Generic[State]):
    """A training program for `runner.main`: build the state, take a step, evaluate.

    A run resumes exactly if `step` depends only on the state, the step number, the seed and the
    configuration. So keep random keys and data iterators in the state, or derive them from the
    step number. Every host calls every method, in the same order.

    Raise `absl.app.UsageError` for bad input, and the runner ends with that one line.

    Args:
        config: `default_config()`, as this job and the run's earlier ones changed it.
        seed: That of `--seed`.
        max_steps: That of `--max_steps`.

    Example:
        >>> import numpy as np, ml_collections
        >>> from jaxckpt import runner
        >>> class Halving(runner.Experiment):
        ...     @staticmethod
        ...     def default_config():
        ...         return ml_collections.ConfigDict({"start": 8.0})
        ...     def init(self):
        ...         return {"x": self.config.start}
        ...     def step(self, state, step):
        ...         return {"x": state["x"] / 2}, {"loss": state["x"]}
        ...     def evaluate(self, state):
        ...         self.stop_if_preempted()
        ...         return {"error": abs(state["x"])}
        ...     def pictures(self, state):
        ...         return {"samples": np.zeros((4, 8, 8, 1))}
        ...     def warm_start(self, state, load):
        ...         return load(state, strict=False)
        >>> halving = Halving(Halving.default_config(), seed=0, max_steps=10)
        >>> halving.step(halving.init(), 0)
        ({'x': 4.0}, {'loss': 8.0})
    """

    #: `True`, or the names of the subtrees that carry `pmap`'s device axis.
    replicated: ClassVar[bool | Sequence[str]] = False
    #: The result of `evaluate` that picks the best step, and whether it should be low or high.
    #: The mode may be left out for a well-known name, such as "loss" or "accuracy".
    best_metric: ClassVar[str | None] = None
    best_mode: ClassVar[Literal["min", "max"] | None] = None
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
        """Gives the settings that `--config` may change. `Experiment` has an example.

        Returns:
            Each with its default, which also fixes its type.
        """
        return ConfigDict()

    @abc.abstractmethod
    def init(self) -> State:
        """Builds the state of a new run. `Experiment` has an example.

        Returns:
            The state, which is also the template for a resume. Keep no reference to its
            arrays, so that a resume can free them before it reads the saved ones.
        """

    @abc.abstractmethod
    def step(self, state: State, step: int) -> tuple[State, Mapping[str, Any]]:
        """Makes one update. `Experiment` has an example.

        Args:
            state: It may be donated or changed in place.
            step: How many updates are finished.

        Returns:
            The new state, and numbers to log. Leave those on the devices: they are fetched only to
            be logged or saved. A device axis is averaged, also one that is sharded across hosts.
        """

    def evaluate(self, state: State) -> Mapping[str, Any]:
        """Judges the state. `Experiment` has an example.

        Args:
            state: It must stay as it is.

        Returns:
            Named numbers, with `best_metric` among them.
        """
        return {}

    def pictures(self, state: State) -> Mapping[str, Any]:
        """Draws samples, at each evaluation. `Experiment` has an example.

        Args:
            state: It must stay as it is.

        Returns:
            Named batches of images, `(n, height, width, channels)`: uint8, or floats from 0 to 1.
            Each batch is written as one PNG grid.
        """
        return {}

    def warm_start(self, state: State, load: Callable[..., Any]) -> State:
        """Fills a new state from `--init_from`; by default, all of it. `Experiment` has an example.

        Args:
            state: What `init` gave.
            load: `load(like, **options)` takes the options of `jaxckpt.load`, such as `skip`.

        Returns:
            The state for step 0.
        """
        loaded: State = load(state)
        return loaded

    def stop_if_preempted(self) -> None:
        """Makes way for a save in a long `evaluate`. `Experiment` has an example.

        Call it now and then, on every host. After a signal it raises an exception that the runner
        catches: the step is saved, and the next start evaluates it.
        """
        if self._poll is not None:
            self._poll()
