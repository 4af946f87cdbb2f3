"""Several surveys in one fit: what they share, the names of what they do not, and overlaps."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np

from clustercal.arrays import sky_directions
from clustercal.data import DataSet, Patches
from clustercal.errors import InputError, log
from clustercal.inference.block import Block

MAX_SURVEYS = 6  # data files in one fit; reports take a survey's number to be one digit
# The sections of a relation, which the parts of one catalogue share.
_OF_RICHNESS = ("mass_richness", "richness_mass", "occupation", "richness_model", "bias_richness")
RELATIONS = (*_OF_RICHNESS, "planck_sz", "spt_sz")
OPTICAL_SECTIONS = ("selection_bias", "projection", "assembly_bias")
# Those that belong to one survey, unless the user ties them.
NUISANCES = (*OPTICAL_SECTIONS, "photoz", "lensing", "profile", "galaxies")
# And those that follow its bins.
_BINNED = ("cluster_bias", "cluster_counts", "cluster_mass", "cluster_stacks", "matter_w")
_BY_LIKELIHOOD = ("likelihoods", "data_vector")
# A patch's centre that is this near another survey's, in the widths of those, lies in that survey.
_INSIDE = 0.4
_MOST_INSIDE = 0.02  # the share of patches that may do so, as along a common border
# Galaxies that cover this much sky beyond the clusters, over the clusters' area, earn a caution.
_GALAXIES_BEYOND = 0.1


@dataclass(frozen=True)
class SurveyNames:
    """The names under which a pipeline keeps one survey's parameters and outputs.

    The first survey has the plain names. `sections` gives another's, such as photoz_2 for photoz.
    Each method exchanges the two names, so that it translates in either direction.
    """

    number: int = 1
    sections: Mapping[str, str] = field(default_factory=dict)

    def section(self, name: str) -> str:
        """Translate a section."""
        plain, _, _ = name.rpartition("_")
        return plain if self.sections.get(plain) == name else self.sections.get(name, name)

    def likelihood(self, name: str) -> str:
        """Translate a likelihood's name: the second survey's wtheta is survey2_wtheta."""
        prefix = f"survey{self.number}_" * (self.number > 1)
        return name.removeprefix(prefix) if name.startswith(prefix) else prefix + name

    def key(self, section: str, name: str) -> tuple[str, str]:
        """Translate an entry of the datablock."""
        return self.section(section), self.likelihood(name) if section in _BY_LIKELIHOOD else name

    def parameter(self, name: str, separator: str = "--") -> str:
        """Translate ``section--name``."""
        section, _, rest = name.partition(separator)
        return self.section(section) + separator + rest


class SurveyBlock:
    """A datablock in which one survey's entries have the plain names."""

    def __init__(self, block: Block, names: SurveyNames) -> None:
        self.block, self.names = block, names

    def __getattr__(self, method: str) -> Callable[..., Any]:
        call, key = getattr(self.block, method), self.names.key
        return lambda section, name, *rest: call(*key(section, name), *rest)

    def __getitem__(self, key: tuple[str, str]) -> Any:
        return self.block[self.names.key(*key)]

    def keys(self) -> list[tuple[str, str]]:
        """Return every entry's section and name."""
        return [self.names.key(*key) for key in self.block.keys()]  # noqa: SIM118


def survey_block(block: Block, names: SurveyNames) -> Any:
    """Return a block as one survey sees it."""
    return block if names.number == 1 else SurveyBlock(block, names)


def _same_catalogue(a: DataSet, b: DataSet) -> bool:
    """Say whether two surveys were cut from one file, which its richest cluster identifies."""
    return a.survey.richest is not None and a.survey.richest == b.survey.richest


def join_surveys(
    surveys: Sequence[DataSet], tied: Collection[str] = (), given: Collection[str] = ()
) -> list[tuple[SurveyNames, DataSet]]:
    """Return each survey's names and data; at an earlier survey's pivot, if they share a section.

    Surveys of one observable share the `tied` sections: photoz for all, or photoz_2 for the second.
    Parts of one catalogue also share the `RELATIONS`, except where `given`, the sections of the
    values file, has one of a survey's own. Two finders' richnesses differ, whatever their name.
    """
    joined, used = [(SurveyNames(), surveys[0])], set()
    for number, data in enumerate(surveys[1:], 2):
        own = {name: f"{name}_{number}" for name in (*RELATIONS, *NUISANCES, *_BINNED)}
        alike = [each for each in joined if each[1].proxy.is_same(data.proxy)]
        twins = [each for each in alike if _same_catalogue(each[1], data)]
        shared = {}
        for name in (*RELATIONS, *NUISANCES):
            if alike and (asked := {name, own[name]} & set(tied)):
                if own[name] in given:
                    raise InputError(
                        f"[clustercal] tie shares [{name}], but the values file has "
                        f"[{own[name]}]. Remove one of them."
                    )
                shared[name] = alike[0]
                used |= asked
            elif twins and name in RELATIONS and own[name] not in given:
                shared[name] = twins[0]
        for name, (names, first) in shared.items():
            own[name] = names.section(name)
            # A mock's truth is stated at its own pivot.
            truth = data.truth if data.proxy == first.proxy else {}
            data = replace(data, proxy=first.proxy, truth=truth)
        joined.append((SurveyNames(number, own), data))
    for name in sorted(set(tied) - used):
        raise InputError(
            f"[clustercal] tie cannot share {name}. It takes {', '.join(RELATIONS + NUISANCES)}, "
            "for surveys whose observables have one label, selection and unit."
        )
    return joined


def _share_inside(a: Patches, b: Patches) -> float:
    """Return the greater share of either survey's patches that lie within the other."""
    cosine = sky_directions(a.ra, a.dec) @ sky_directions(b.ra, b.dec).T
    near = cosine > np.cos(_INSIDE * max(a.size, b.size))
    return max(near.any(axis=0).mean(), near.any(axis=1).mean())


def require_independent(surveys: Sequence[DataSet], files: Sequence[str]) -> None:
    """Refuse surveys that cannot be fitted together, as their covariance is taken to be zero."""
    if len(surveys) > MAX_SURVEYS:
        raise InputError(f"One fit takes at most {MAX_SURVEYS} data files. Give fewer.")
    for (a, first), (b, second) in combinations(zip(surveys, files, strict=True), 2):
        if a.blind != b.blind:
            raise InputError(
                f"Only one of {first} and {second} is blind, and a fit of both would show the "
                "shift. Measure both with the same [blinding] phrase."
            )
        if a.blind_tag != b.blind_tag:
            raise InputError(
                f"{first} and {second} were not blinded with one phrase, so their masses would "
                "disagree and show the shifts. Measure both with the same [blinding] phrase."
            )
        low = max(min(s.z_range[0] for s in each.samples) for each in (a, b))
        high = min(max(s.z_range[1] for s in each.samples) for each in (a, b))
        if low >= high - 1e-3:
            continue
        if any(x.area > x.overlap + _GALAXIES_BEYOND for x in (*a.galaxies, *b.galaxies)):
            log.warning(
                "Caution: galaxies reach beyond the clusters' sky in %s or %s. They are taken not "
                "to reach the other survey; if they do, measure again with a tighter [region].",
                *(first, second),
            )
        patches = a.survey.patches, b.survey.patches
        twins = [s.count for s in a.samples] == [s.count for s in b.samples]
        if patches[0] and patches[1]:
            overlap = _share_inside(patches[0], patches[1]) > _MOST_INSIDE
        elif not (overlap := twins):
            log.warning(
                "Caution: nothing shows whether %s and %s share any sky. They are taken not to.",
                *(first, second),
            )
        if overlap:
            raise InputError(
                f"{first} and {second} overlap on the sky at z = {low:g} to {high:g}, so a fit of "
                "both would count the same structures twice. Measure one again without that part, "
                "by [region] or [bins] redshift."
            )
