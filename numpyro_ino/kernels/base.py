"""The kernel algebra: layers, in sequence and in parallel."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial, reduce
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_ino.checks import check_channels, output_domain, read_channels, read_inputs
from numpyro_ino.compiling import jit
from numpyro_ino.covariance import CovarianceOperator, Given, layer_operator
from numpyro_ino.covariance.averaged import Averaged
from numpyro_ino.covariance.forms import Form, Lags
from numpyro_ino.covariance.patches import space_around
from numpyro_ino.covariance.residual import WithResidual
from numpyro_ino.covariance.structure import CovarianceMap, Deviation, Separability, Structure
from numpyro_ino.covariance.tangent import (
    Kernels,
    TangentMap,
    product,
    product_of_branches,
    sum_of_branches,
    through_fixed_layer,
    through_random_layer,
)
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, in_time
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.domains.space import Space
from numpyro_ino.domains.symmetry import Group, Symmetry
from numpyro_ino.kernels import twins
from numpyro_ino.kernels.parameters import Scalar, check_axes, check_variance, show_call
from numpyro_ino.kernels.residual import Residual
from numpyro_ino.kernels.twins import Slot, Twin
from numpyro_ino.memory import require_memory
from numpyro_ino.precision import in_float64, is_concrete, to_numpy
from numpyro_ino.pytree import Pytree, pytree_method


class Kernel(Pytree):
    """A prior over operators. Join layers with `a >> b` (a, then b), `a + b` and `a * b`.

    The last two are the sum and the pointwise product of independent branches. A product is a gate:
    like an activation, it needs a random linear layer after it.

    A kernel is a pytree whose leaves are its hyperparameters. A layer is one class: its base says
    what kind it is, `bind` gives its map of covariances, and `twin` its form at finite width.

    Examples:
        >>> from numpyro_ino import FourierConv, Linear, ReLU
        >>> FourierConv(5) + Linear() >> ReLU() >> Linear()
        FourierConv(5) + Linear() >> ReLU() >> Linear()
    """

    # False for a layer that can tell a point from its mirror image in a wall.
    symmetric: ClassVar[bool] = True
    # True for a layer whose prior mirrors and signs leave as it is, and also an exchange of axes
    # if no hyperparameter is given for each axis.
    isotropic: ClassVar[bool] = False
    # False for a layer whose output at one point does not depend on its input at any later one.
    reads_the_future: ClassVar[bool] = True

    @abstractmethod
    def structure(self, incoming: Structure, space: Space) -> Structure:
        """Describe the output, and refuse an input or a domain that does not suit."""

    @abstractmethod
    def bind(self, diagonal: Form) -> CovarianceMap:
        """The layer's map of covariances, given `diagonal`: that of each function with itself.

        Whatever is the same for all pairs is computed here, and not again for each tile.
        """

    def bind_tangent(self, diagonal: Form) -> TangentMap:
        """As `bind`, for the covariance and the tangent kernel together. It follows from `bind`."""
        random = _is_random(self, space_around(diagonal.space))
        rule = partial(through_random_layer if random else through_fixed_layer, self.bind(diagonal))
        return rule if self.reads_input else lambda kernels: rule(Kernels(kernels.covariance))

    @abstractmethod
    def twin(self, slot: Slot, key: Array) -> Twin:
        """A random layer of finite width, whose prior this is."""

    def twin_channels(self, slot: Slot) -> int:
        """How many channels its twin gives."""
        return slot.fan_out

    def has_entries(self, incoming: Structure) -> bool:
        """Whether `bind` also works on single entries of the covariance."""
        return False

    @property
    def reads_input(self) -> bool:
        """False if the output is the same whatever comes in."""
        return True

    @property
    def is_linear(self) -> bool:
        """Whether it is known to be linear in its input, up to a constant."""
        return False

    @property
    def integrates(self) -> bool:
        """Whether it integrates over its input's domain, and so can cross to another."""
        return False

    def separability(self, incoming: Separability) -> Separability:
        """How its output's covariance depends on position, given its input's."""
        return Separability.GENERAL

    @property
    def ends_in_pool(self) -> bool:
        """Whether it, or one of its last branches, is constant in space after an integral."""
        constant = self.separability(Separability.GENERAL) is Separability.CONSTANT
        return self.integrates and constant

    def space_after(self, space: Space) -> Space:
        """Where its output lives, if its input lives on `space`."""
        return space.target if self.integrates and space.target else space

    def describe(self, incoming: Structure, space: Space) -> Structure:
        """`structure`, with what is gathered along the way."""
        output = self.structure(incoming, space)
        separability = self.separability(incoming.separability)
        compact = output.stationary or output.factored or separability is not Separability.GENERAL
        obstacle = output.without_entries if self.has_entries(incoming) else self
        return replace(
            output,
            costly=incoming.costly or output.costly or not compact,
            symmetric=incoming.symmetric and output.symmetric and self.symmetric,
            without_entries=incoming.without_entries or obstacle,
            separability=separability,
        )

    def output_structure(self, channels: int, space: Space) -> Structure:
        """That of a whole kernel on inputs with so many channels. It raises if that is invalid."""
        if space.target and not self.integrates:
            raise _never_crosses(self)
        return _gaussian_structure(self, Structure(channels=channels, factored=True), space)

    def layers(self) -> Iterator["Kernel"]:
        """The single layers, in the order written."""
        yield self

    def placed_layers(self, space: Space) -> Iterator[tuple["Kernel", Space]]:
        """Each of `layers` with the space that it reads, if the kernel's inputs lie on `space`."""
        yield self, space

    def is_invariant(self, group: Group) -> bool:
        """Whether its prior is known to be unchanged by every element of `group`."""
        by_axis = any(np.ndim(getattr(self, x.name)) for x in fields(self))
        return self.isotropic and not (group.swaps and by_axis)

    @property
    def own_channels(self) -> int | None:
        """How many output channels it has hyperparameters for; None if they are all alike."""
        counts = (layer.own_channels for layer in self.layers() if layer is not self)
        return next(filter(None, counts), None)

    def for_channel(self, index: Array) -> "Kernel":
        """The kernel of one of those channels."""
        return self._with_each_layer(lambda layer: layer.for_channel(index))

    @property
    def causal_layers(self) -> list[Any]:
        """Each `CausalConv` in it."""
        return [x for layer in self.layers() if layer is not self for x in layer.causal_layers]

    def with_lags(self, grid: Grid) -> "Kernel":
        """With as many lags in each causal filter as its memory needs on `grid`."""
        return self._with_each_layer(lambda layer: layer.with_lags(grid))

    def on_domain(self, domain: Domain) -> tuple["Kernel", Domain]:
        """The kernel and the domain as they see each other. Only causal layers change either."""
        if not (causal := self.causal_layers):
            return self, domain
        grid = in_time(domain, {layer.axis for layer in causal})
        if other := next((x for x in self.layers() if x.reads_the_future), None):
            raise ValueError(
                f"{other} reads the future, and mirrors the axis of time, so it cannot be in one "
                "kernel with CausalConv. Use only causal and pointwise layers."
            )
        if (group := self.averaged_over) and any(g.flip or g.swap for g in group.symmetries):
            raise ValueError("A kernel with CausalConv takes only symmetries that change signs.")
        return self.with_lags(grid), grid

    @property
    def averaged_over(self) -> Group | None:
        """The group of an `equivariant` kernel."""
        return None

    def equivariant(self, *symmetries: Symmetry) -> "Kernel":
        """The kernel of this operator averaged over the group that the `symmetries` generate.

        Every draw then has those symmetries exactly. Averaging lowers the variance, by up to the
        number of elements in the group. No layer can follow.

        Examples:
            >>> from numpyro_ino import FourierConv
            >>> FourierConv(5).equivariant(Symmetry(flip=0))
            (FourierConv(5)).equivariant(Symmetry(flip=0))
        """
        group = Group(symmetries)
        return Equivariant(self, group, self.is_invariant(group)) if symmetries else self

    def tangent(self) -> "Kernel":
        """The neural tangent kernel, which governs gradient descent on this operator's weights.

        It has the same hyperparameters and the same structure, so the same solvers take it. No
        layer can follow. For what training itself gives, see `gradient_flow`.

        Examples:
            >>> from numpyro_ino import Grid, Linear
            >>> kernel, f = (Linear(2.0) >> Linear()).tangent(), np.ones((1, 4))
            >>> kernel, float(kernel.covariance(f, f, Grid(4)).max())
            ((Linear(2.0) >> Linear()).tangent(), 4.0)
        """
        return Tangent(self)

    @in_float64
    def normalized(
        self,
        inputs: ArrayLike | None,
        grid: Domain | None,
        variance: Scalar = 1,
        *,
        input_grid: Domain | None = None,
        parameters: ArrayLike | None = None,
    ) -> "Kernel":
        """This kernel times the factor that makes its variance average `variance`.

        The average is over these inputs and the free nodes. It takes the units of the domain and
        of the inputs out of a prior. The factor is fixed from then on, for new inputs too, and
        further layers may follow.

        Args:
            inputs, grid, input_grid, parameters: As in `InfiniteNO`.

        Examples:
            >>> from numpyro_ino import Grid, MaternConv
            >>> f, year = np.random.default_rng(0).normal(size=(5, 12)), Grid(12, length=365.0)
            >>> kernel = MaternConv(30.0, 1.5).normalized(f, year, 2.0)
            >>> round(float(np.einsum("ixix", kernel.covariance(f, f, year))) / f.size, 6)
            2.0
        """
        grid = output_domain(grid, input_grid, inputs is not None)
        source = InputDomain.of(input_grid, grid)
        channels, count = read_channels(inputs, parameters, source, grid)
        kernel = self.with_parameters(count)
        own = to_numpy(
            _mean_variance(kernel.operator(channels, grid, input_domain=source.other_region))
        )
        if is_concrete(own) and not 0 < own < np.inf:
            raise ValueError(
                f"{self} has a variance of {own} on these inputs, so no factor can normalize it. "
                "Pass inputs that are not all zero, or add a Bias."
            )
        return self.amplified(Gain(check_variance(variance) / own))

    def with_parameters(self, count: int) -> "Kernel":
        """For inputs whose last `count` channels are scalars, which no symmetry changes."""
        return self

    def amplified(self, gain: "Kernel") -> "Kernel":
        """This kernel times the variance of `gain`, even if no layer may follow it."""
        return self >> gain

    def operator(
        self,
        inputs: Any,
        domain: Domain,
        refinement: tuple[int, ...] | None = None,
        residual: Deviation | None = None,
        input_domain: Domain | None = None,
    ) -> CovarianceOperator:
        """Its covariance on some inputs, with any `residual`. The rest are fields of `Given`."""
        kernel, domain = self.on_domain(domain)
        if kernel.causal_layers and input_domain is not None:
            raise _never_crosses(kernel)
        covariance = kernel._operator(Given(kernel, inputs, domain, refinement, input_domain))
        return covariance if residual is None else WithResidual(covariance, residual)

    def _operator(self, given: Given) -> CovarianceOperator:
        return layer_operator(given)

    @pytree_method
    @in_float64
    def covariance(
        self, f1: ArrayLike, f2: ArrayLike, grid: Domain | None, *, input_grid: Domain | None = None
    ) -> Array:
        """The covariance between the outputs for two sets of input functions.

        Args:
            f1, f2: `(n, *grid.shape)` or `(n, *grid.shape, channels)`.
            grid, input_grid: As in `InfiniteNO`.

        Returns:
            `(n1, *grid.shape, n2, *grid.shape)`, in float64.

        Examples:
            >>> import numpy as np
            >>> from numpyro_ino import Grid, Linear
            >>> Linear(2.0).covariance(np.ones((3, 8)), np.ones((5, 8)), Grid(8)).shape
            (3, 8, 5, 8)
        """
        grid = output_domain(grid, input_grid)
        source = InputDomain.of(input_grid, grid)
        first, second = read_inputs("f1", f1, source, grid), read_inputs("f2", f2, source, grid)
        check_channels("f2", second.shape[-1], first.shape[-1])
        if self.averaged_over and len(self.averaged_over.output_signs) > 1:
            raise ValueError(
                f"{self} has a covariance for each output channel. Give its symmetries the signs "
                "of one channel at a time."
            )
        covariance = self.operator(first, grid, input_domain=source.other_region)
        require_memory(
            8 * len(second) * (2 * len(first) * grid.size**2 + 4 * covariance.pair_size),
            f"The covariance of {len(first)} by {len(second)} functions of {grid.size} points",
            "Pass fewer functions at a time. InfiniteNO does without this array.",
        )
        return _matrix(covariance, second)

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(_members(self, Sum, "+") + _members(other, Sum, "+"))

    def __mul__(self, other: "Kernel") -> "Kernel":
        return Product(_members(self, Product, "*") + _members(other, Product, "*"))

    def __rshift__(self, other: "Kernel") -> "Kernel":
        first, second = _members(self, Chain, ">>"), _members(other, Chain, ">>")
        if not second[0].reads_input:
            name = type(next(second[0].layers())).__name__
            raise ValueError(
                f"{name} ignores its input, so after >> it would discard the layers before it. To "
                "add it to a layer, use +, as in MaternConv(...) + Bias() >> Erf(), or in "
                "Linear() + (Coordinates() >> Linear())."
            )
        return Chain(first + second)

    def __repr__(self) -> str:
        return show_call(self)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__repr__" not in vars(cls):  # or the dataclass machinery would write its own
            cls.__repr__ = Kernel.__repr__  # type: ignore[method-assign]

    def _with_each_layer(self, change: Callable[["Kernel"], "Kernel"]) -> "Kernel":
        """After `change` on each kernel that it is directly made of."""

        def is_layer(node: Any) -> bool:
            return isinstance(node, Kernel) and node is not self

        return jax.tree.map(lambda x: change(x) if is_layer(x) else x, self, is_leaf=is_layer)

    def _check_axes(self, space: Space, *names: str) -> None:
        for name in names:
            check_axes(self, name, getattr(self, name), space)


class Gain(Kernel):
    """A fixed factor on the covariance, with no weights: what `Kernel.normalized` appends."""

    variance: Scalar
    is_linear: ClassVar[bool] = True
    reads_the_future: ClassVar[bool] = False

    def structure(self, incoming: Structure, space: Space) -> Structure:
        return incoming

    def has_entries(self, incoming: Structure) -> bool:
        return True

    def is_invariant(self, group: Group) -> bool:
        return True

    def separability(self, incoming: Separability) -> Separability:
        return incoming

    def bind(self, diagonal: Form) -> CovarianceMap:
        return lambda form: form.scaled(self.variance)

    def twin(self, slot: Slot, key: Array) -> Twin:
        return twins.Scaling(twins.Fixed(self.variance**0.5))

    def twin_channels(self, slot: Slot) -> int:
        return slot.fan_in


class Composite(Kernel):
    """Several kernels joined by one operation."""

    parts: tuple[Kernel, ...]

    def has_entries(self, incoming: Structure) -> bool:
        return True  # unless a part says otherwise

    def is_invariant(self, group: Group) -> bool:
        return all(part.is_invariant(group) for part in self.parts)

    @property
    def is_linear(self) -> bool:
        return all(part.is_linear for part in self.parts)

    @property
    def integrates(self) -> bool:
        return any(part.integrates for part in self.parts)

    def layers(self) -> Iterator[Kernel]:
        for part in self.parts:
            yield from part.layers()


class Chain(Composite):
    """Layers in sequence: what `>>` builds."""

    @property
    def reads_input(self) -> bool:
        return all(part.reads_input for part in self.parts)

    @property
    def ends_in_pool(self) -> bool:
        return super().ends_in_pool or self.parts[self._last].ends_in_pool

    @property
    def _last(self) -> int:
        """The index of the last part that is more than a factor."""
        return max(k for k, part in enumerate(self.parts) if not isinstance(part, Gain))

    def structure(self, incoming: Structure, space: Space) -> Structure:
        for part in self.parts:
            incoming, space = part.describe(incoming, space), part.space_after(space)
        return incoming

    def separability(self, incoming: Separability) -> Separability:
        return reduce(lambda state, part: part.separability(state), self.parts, incoming)

    def placed_layers(self, space: Space) -> Iterator[tuple[Kernel, Space]]:
        for part in self.parts:
            yield from part.placed_layers(space)
            space = part.space_after(space)

    def bind(self, diagonal: Form) -> CovarianceMap:
        maps = [self.parts[0].bind(diagonal)]
        for part in self.parts[1:]:
            diagonal = maps[-1](diagonal)
            maps.append(part.bind(diagonal))
        return lambda form: reduce(lambda state, step: step(state), maps, form)

    def bind_tangent(self, diagonal: Form) -> TangentMap:
        maps = [self.parts[0].bind_tangent(diagonal)]
        for part in self.parts[1:]:
            diagonal = maps[-1](Kernels(diagonal)).covariance
            maps.append(part.bind_tangent(diagonal))
        return lambda kernels: reduce(lambda state, step: step(state), maps, kernels)

    def twin(self, slot: Slot, key: Array) -> Twin:
        drawn, channels = [], slot.fan_in
        for index, part_key in enumerate(jax.random.split(key, len(self.parts))):
            last = index >= self._last
            inner = replace(slot, fan_in=channels, fan_out=slot.fan_out if last else slot.width)
            drawn.append(self.parts[index].twin(inner, part_key))
            channels = self.parts[index].twin_channels(inner)
        return twins.Sequential(tuple(drawn))

    def __repr__(self) -> str:
        return " >> ".join(map(repr, self.parts))


class Branches(Composite):
    """Independent branches on one input, each of which is a Gaussian process."""

    @property
    def reads_input(self) -> bool:
        return any(part.reads_input for part in self.parts)

    def structure(self, incoming: Structure, space: Space) -> Structure:
        branches = [
            _gaussian_structure(part, incoming, self._start_of(part, space)) for part in self.parts
        ]
        return replace(
            next((branch for branch in branches if not branch.stationary), branches[0]),
            factored=all(branch.factored for branch in branches),
            costly=any(branch.costly for branch in branches),
            symmetric=all(branch.symmetric for branch in branches),
            without_entries=next(filter(None, (x.without_entries for x in branches)), None),
        )

    def bind(self, diagonal: Form) -> CovarianceMap:
        maps = [(part, part.bind(self._given_to(part, diagonal))) for part in self.parts]
        return lambda form: reduce(self._join, (step(self._given_to(x, form)) for x, step in maps))

    def bind_tangent(self, diagonal: Form) -> TangentMap:
        def given_to(part: Kernel, kernels: Kernels) -> Kernels:
            form = self._given_to(part, kernels.covariance)
            return kernels if form is kernels.covariance else Kernels(form)

        maps = [(part, part.bind_tangent(self._given_to(part, diagonal))) for part in self.parts]
        return lambda kernels: self._join_tangents([step(given_to(x, kernels)) for x, step in maps])

    def placed_layers(self, space: Space) -> Iterator[tuple[Kernel, Space]]:
        for part in self.parts:
            yield from part.placed_layers(self._start_of(part, space))

    @staticmethod
    @abstractmethod
    def _join(first: Form, second: Form) -> Form:
        """The covariance of two branches together."""

    @staticmethod
    @abstractmethod
    def _join_tangents(branches: list[Kernels]) -> Kernels:
        """Likewise for all, with the tangent kernel."""

    def _twins(self, slot: Slot, key: Array) -> tuple[Twin, ...]:
        keys = jax.random.split(key, len(self.parts))
        return tuple(part.twin(slot, keys[k]) for k, part in enumerate(self.parts))

    def _given_to(self, part: Kernel, form: Form) -> Form:
        space = self._start_of(part, form.space)
        if space is form.space:
            return form
        return Lags(space, form.pairs, jnp.zeros((1,) * (space.ndim + 2)))

    def _start_of(self, part: Kernel, space: Space) -> Space:
        """Where the branches cross to another domain, one that reads no input starts there."""
        if not (space.target and self.integrates) or part.integrates:
            return space
        if part.reads_input:
            raise _never_crosses(part)
        return space.target


class Sum(Branches):
    """What `+` builds."""

    _join, _join_tangents = (
        staticmethod(lambda first, second: first + second),
        staticmethod(sum_of_branches),
    )

    @property
    def ends_in_pool(self) -> bool:
        return any(part.ends_in_pool for part in self.parts)

    def separability(self, incoming: Separability) -> Separability:
        constant = all(x.separability(incoming) is Separability.CONSTANT for x in self.parts)
        return Separability.CONSTANT if constant else Separability.GENERAL

    def twin(self, slot: Slot, key: Array) -> Twin:
        return twins.Parallel(self._twins(slot, key))

    def __repr__(self) -> str:
        return " + ".join(f"({p!r})" if isinstance(p, Chain) else repr(p) for p in self.parts)


class Product(Branches):
    """What `*` builds."""

    _join, _join_tangents = staticmethod(product), staticmethod(product_of_branches)
    is_linear: ClassVar[bool] = False

    def structure(self, incoming: Structure, space: Space) -> Structure:
        own = Branches.structure(self, incoming, space)
        return replace(own, gaussian=False, factored=False, channels=None)

    def separability(self, incoming: Separability) -> Separability:
        kinds = (part.separability(incoming) for part in self.parts)
        varying = [x for x in kinds if x is not Separability.CONSTANT]
        return Separability.GENERAL if len(varying) > 1 else (*varying, Separability.CONSTANT)[0]

    def twin(self, slot: Slot, key: Array) -> Twin:
        return twins.Gate(self._twins(slot, key))

    def __repr__(self) -> str:
        return " * ".join(f"({p!r})" if isinstance(p, Composite) else repr(p) for p in self.parts)


class Whole(Kernel):
    """Something made of a whole `kernel`, whose layers it describes. No layer can be joined to it.

    Attributes:
        method: The name of the method of `Kernel` that builds it.
    """

    kernel: Kernel
    method: ClassVar[str]

    def structure(self, incoming: Structure, space: Space) -> Structure:
        return self.kernel.describe(incoming, space)

    @property
    def is_linear(self) -> bool:
        return self.kernel.is_linear

    @property
    def integrates(self) -> bool:
        return self.kernel.integrates

    @property
    def ends_in_pool(self) -> bool:
        return self.kernel.ends_in_pool

    def layers(self) -> Iterator[Kernel]:
        return self.kernel.layers()

    def placed_layers(self, space: Space) -> Iterator[tuple[Kernel, Space]]:
        return self.kernel.placed_layers(space)


class Equivariant(Whole):
    """`kernel`'s operator averaged over a group: what `Kernel.equivariant` builds.

    It describes the layers inside it, and its `operator` does the averaging.

    Attributes:
        invariant: Whether `kernel`'s prior is known to be unchanged by the group.
    """

    group: Group = eqx.field(static=True)
    invariant: bool = eqx.field(static=True)
    method: ClassVar[str] = "equivariant"

    @property
    def averaged_over(self) -> Group:
        return self.group

    def equivariant(self, *symmetries: Symmetry) -> Kernel:
        return self.kernel.equivariant(*self.group.symmetries, *symmetries)

    def tangent(self) -> Kernel:
        return replace(self, kernel=self.kernel.tangent())

    def with_parameters(self, count: int) -> Kernel:
        return replace(self, group=replace(self.group, parameters=count)) if count else self

    def amplified(self, gain: Kernel) -> Kernel:
        return replace(self, kernel=self.kernel.amplified(gain))

    def _operator(self, given: Given) -> CovarianceOperator:
        # A pool is constant in space, whatever it makes of the inputs' axes.
        integrals = (x for x in self.layers() if x.integrates and not x.ends_in_pool)
        isotropic = self.invariant or all(layer.is_invariant(self.group) for layer in integrals)
        inner = layer_operator(replace(given, kernel=self.kernel))
        return Averaged(inner, self.group, self.invariant, isotropic)

    def bind(self, diagonal: Form) -> CovarianceMap:
        raise TypeError(f"{self} is no layer: its operator averages whole covariances.")

    def twin(self, slot: Slot, key: Array) -> Twin:
        return self.kernel.twin(slot, key)

    def __repr__(self) -> str:
        return f"({self.kernel!r}).equivariant({', '.join(map(repr, self.group.symmetries))})"


class Tangent(Whole):
    """`kernel`'s neural tangent kernel, times any `gains`: what `Kernel.tangent` builds."""

    gains: tuple[Kernel, ...] = ()
    method: ClassVar[str] = "tangent"

    def describe(self, incoming: Structure, space: Space) -> Structure:
        return self.structure(incoming, space)

    def is_invariant(self, group: Group) -> bool:
        return self.kernel.is_invariant(group)

    def tangent(self) -> Kernel:
        raise ValueError(
            f"{self} is a tangent kernel already, and has no weights to train. Use the kernel "
            "that it was made from."
        )

    def amplified(self, gain: Kernel) -> Kernel:
        return replace(self, gains=(*self.gains, gain))

    def bind(self, diagonal: Form) -> CovarianceMap:
        both = self.kernel.bind_tangent(diagonal)

        def step(form: Form) -> Form:
            tangent = both(Kernels(form)).tangent
            assert tangent is not None  # a kernel ends in a random layer
            return reduce(lambda x, gain: gain.bind(x)(x), self.gains, tangent)

        return step

    def twin(self, slot: Slot, key: Array) -> Twin:
        raise ValueError(
            f"{self} describes training, and is the prior of no finite operator. Give FiniteNO the "
            'kernel that it was made from, and parameterization="ntk".'
        )

    def __repr__(self) -> str:
        return f"({self.kernel!r}).tangent()" + "".join(f".amplified({x})" for x in self.gains)


def _is_random(layer: Kernel, space: Space) -> bool:
    """Whether `layer` has weights: only then is its output Gaussian where its input is not."""
    try:
        return layer.structure(Structure(stationary=True, factored=True), space).gaussian
    except ValueError:  # as from an activation, which refuses such an input
        return False


def _never_crosses(kernel: Kernel) -> ValueError:
    return ValueError(
        f"The inputs are not on the domain of the outputs, and {kernel} never crosses from one to "
        "the other. Give each branch a MaternIntegral or a MaternPool. If it is meant to be one "
        "domain, give both grids the same length, origin and boundary, or both meshes one region."
    )


def _gaussian_structure(kernel: Kernel, incoming: Structure, space: Space) -> Structure:
    """The structure of a whole kernel or a branch, which must be a Gaussian process."""
    structure = kernel.describe(incoming, space)
    if not structure.gaussian:
        raise ValueError(
            f"{kernel} is no Gaussian process: a kernel, and each branch of a sum or a product, "
            f"must end in a random linear layer. Add one, as in ({kernel} >> Linear())."
        )
    return structure


@jit
def _mean_variance(covariance: CovarianceOperator) -> Array:
    """Over the functions, the free nodes, and the channels that a symmetry tells apart."""
    group, free = covariance.structure.group, covariance.domain.free
    sets: Any = range(len(group.output_signs) if group else 1)
    return jnp.mean(jnp.stack([covariance.for_channel_set(k).diagonal() for k in sets]), where=free)


@jax.jit
def _matrix(covariance: CovarianceOperator, others: Array) -> Array:
    shape = covariance.domain.shape
    return covariance.matrix(others).reshape(covariance.count, *shape, len(others), *shape)


def keeping_stationarity(layer: Kernel, incoming: Structure) -> Structure:
    """The output of a random linear layer that neither creates nor destroys stationarity."""
    cause = None if incoming.stationary else incoming.cause or layer
    return replace(incoming, gaussian=True, channels=None, cause=cause)


def check_kernel(kernel: Any, where: str = "kernel") -> None:
    """Raise TypeError unless `kernel` is one. `where` names it in the message."""
    if not isinstance(kernel, Kernel):
        hint = f" Call it: {kernel.__name__}(...)." if isinstance(kernel, type) else ""
        hint += " Pass it as InfiniteNO(..., residual=)." * isinstance(kernel, Residual)
        raise TypeError(
            f"{where} must be built from layers, such as MaternConv(0.1, 1.5) >> Erf() >> "
            f"Linear(), not {type(kernel).__name__}.{hint}"
        )


def _members(kernel: Kernel, kind: type[Composite], sign: str) -> tuple[Kernel, ...]:
    check_kernel(kernel, f"Each side of {sign}")
    if isinstance(kernel, Whole):
        raise ValueError(
            f"{kernel} is a whole operator, and cannot be joined to layers with {sign}. Join them "
            f"first, and call {kernel.method} on the result."
        )
    return kernel.parts if isinstance(kernel, kind) else (kernel,)
