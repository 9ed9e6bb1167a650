"""The rules of `scientific_metadata.sample`, which other writers fill in."""

from typing import Any

from qem_dask.format.fields import Json, is_filled, is_positive, of_kind, parse_object, require

_ROLES = ("film", "substrate", "support", "particle")
_METHODS = (
    *("diffraction_ridge", "pacbed_fit", "ssb_depth"),
    *("ptychography_multislice", "cross_section", "nominal"),
)


def check_sample(value: object, documents: dict[str, Json]) -> None:
    sample = of_kind(value, dict, "sample")
    require(is_filled(sample.get("provenance")), "sample has no provenance")
    _check_texts(sample, "id", "name", "description", "orientation_relationship", "evidence")
    _check_choice(sample, "geometry", ("cross-section", "plan-view"))
    _check_direction(sample, "growth_direction")
    components = of_kind(sample.get("components", {}), dict, "sample.components")
    labels = list(components)
    for label, component in components.items():
        require(label, "a sample component has an empty label")
        _check_component(of_kind(component, dict, "a sample component"), labels, documents)
    in_view = of_kind(sample.get("components_in_view", []), list, "components_in_view")
    require(all(label in labels for label in in_view), "components_in_view names an unknown component")


def _check_texts(section: Json, *keys: str) -> None:
    for key in keys:
        of_kind(section.get(key, ""), str, f"the sample's {key}")


def _check_choice(section: Json, key: str, choices: tuple[str, ...]) -> None:
    require(
        section.get(key, choices[0]) in choices, f"the sample's {key} must be one of {', '.join(choices)}"
    )


def _are_integers(value: Any, *lengths: int) -> bool:
    return isinstance(value, list) and len(value) in lengths and all(type(item) is int for item in value)


def _check_direction(section: Json, key: str) -> None:
    if key in section:
        valid = _are_integers(section[key], 3, 4) and any(section[key])
        require(valid, f"the sample's {key} must be 3 or 4 integers, not all zero")


def _check_component(component: Json, labels: list[str], documents: dict[str, Json]) -> None:
    _check_choice(component, "role", _ROLES)
    _check_texts(component, "chemical_formula")
    _check_direction(component, "zone_axis")
    if "cif" in component:
        cif = of_kind(component["cif"], dict, "a component's cif")
        document = documents.get(of_kind(cif.get("document"), str, "a cif's document"), {})
        require(document and document["sha256"] == cif.get("sha256"), "a cif names no source document")
        of_kind(parse_object(document["content"], "a cif document").get("cif"), str, "a cif")
    estimates = of_kind(component.get("thickness_estimates", []), list, "thickness_estimates")
    for estimate in estimates:
        _check_thickness(of_kind(estimate, dict, "a thickness estimate"), labels)
    preferred = sum(estimate.get("preferred", False) for estimate in estimates)
    require(preferred <= 1, "a component prefers more than one thickness")


def _check_thickness(estimate: Json, labels: list[str]) -> None:
    require(estimate.get("method") in _METHODS, "a thickness estimate has an unknown method")
    require(estimate.get("unit") == "angstrom", "a thickness must be in angstrom")
    bounds = of_kind(estimate.get("range", [1, 1]), list, "a thickness range")
    numbers = [estimate.get("value"), estimate.get("uncertainty", 1), *bounds]
    require(all(map(is_positive, numbers)), "a thickness must be a number above 0")
    require(len(bounds) == 2 and bounds[0] <= bounds[1], "a thickness range must be [low, high]")
    _check_texts(estimate, "reference", "date")
    of_kind(estimate.get("preferred", False), bool, "preferred")
    require(
        "region" not in estimate or _is_region(estimate["region"], labels), "a thickness has a bad region"
    )


def _is_region(region: object, labels: list[str]) -> bool:
    if not isinstance(region, dict):
        return region in labels
    if not all(_are_integers(pair, 2) and min(pair) >= 0 for pair in region.values()):
        return False
    is_box = set(region) == {"rows", "cols"} and all(low < high for low, high in region.values())
    return is_box or set(region) == {"point"}
