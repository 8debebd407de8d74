"""The defaults for each kind of study, in one place. Not collective."""

from dataclasses import dataclass, replace

from gpmpi.model.model import Model

_NEIGHBOURS = {1: 8, 2: 15, 3: 24}  # By dimension. Above, ten for each.
_MANY_FUNCTIONALS = 5  # At a point. With more, fewer points say as much.


@dataclass(frozen=True)
class Study:
    """The defaults of a steady forward problem, which the other studies amend.

    Lengths are in units of the domain's longest side.
    """

    neighbours: int
    reach: int  # The points that a prediction or a stencil reads.
    folds: bool = False  # Whether the factor measures one functional for each equation.
    # Beyond this drift, the steps that an old factor adds cost more than a new one.
    drift: float = 0.1
    supernode: int = 16
    smoothness: float = 3.5  # ν, less the order of the unknown's derivatives.
    length: float = 2.0  # So long that the kernel acts as a polyharmonic spline.
    dense_length: float = 0.7  # With a longer one, Θ is singular in float64.
    dense_nugget: float = 1e-13
    multigrid: bool = True
    repeats: bool = False  # Whether each linearisation serves many solves, with other data.
    reuse: int = 1  # Multigrid takes over at so many times the usual number of points.


def _folded(model: Model, study: Study) -> Study:
    """Fewer functionals at a point say less, which a smoother kernel makes up for at no cost."""
    study = replace(study, folds=True, smoothness=4.5)
    if model.dimension > 2:  # Values alone must pin the polynomials, of which there are many.
        return replace(study, reach=3 * study.neighbours)
    if len(model.unknowns) > 1:  # A block's cost grows with the cube of its size.
        return replace(study, supernode=8)
    return study


def _steady(model: Model, dense: bool) -> Study:
    neighbours = _NEIGHBOURS.get(model.dimension, 10 * model.dimension)
    if model.order(model.equations) > 2:
        neighbours *= 2
    study = Study(neighbours, reach=2 * neighbours)
    interior = model.inner_rule
    saves = len(interior.variables) > len(model.unknowns) + len(interior.labels)
    # Observations read derivatives too. In 1-D a new factor costs more than measuring them all.
    if saves and model.dimension > 1 and not (dense or model.observations):
        return _folded(model, study)
    return study


def _stepped(model: Model, study: Study) -> Study:
    assert model.evolution is not None
    # Many solves with one matrix keep the direct solver ahead for longer.
    study = replace(study, repeats=True, reuse=4, drift=0.3)
    # With a smoother kernel, advection has growing modes that the filter cannot hold down.
    study = replace(study, smoothness=Study.smoothness)
    if model.dimension == 1:  # Products with J then cost more than the factor does.
        study = replace(study, supernode=4)
    if max(model.evolution.orders) == 2:  # Smoother kernels make waves less stable.
        study = replace(study, smoothness=2.5)
    return study


def _inverse(model: Model, study: Study) -> Study:
    study = replace(
        study,
        smoothness=2.5,
        length=0.4,  # It only starts the fit.
        dense_length=0.4,
        dense_nugget=1e-10,
        multigrid=False,  # Observations pin single points, which its coarse levels miss.
    )
    if not model.seeks_fields:
        return study
    # Smooth priors on a coefficient and on the solution would count the same smoothness twice.
    study = replace(study, smoothness=1.5)
    if len(model.inner_rule.variables) > _MANY_FUNCTIONALS:
        study = replace(study, neighbours=2 * study.neighbours // 3, supernode=8)
    return study


def study_of(model: Model, dense: bool) -> Study:
    """Return the defaults that suit a model, for the ``dense`` method or the sparse one."""
    study = _steady(model, dense)
    if model.evolution is not None:
        return _stepped(model, study)
    return _inverse(model, study) if model.observations else study
