"""What the user calls each unit."""

import pandas as pd

from misspec.core.arrays import Array
from misspec.estimation.estimate import Estimate


def unit_labels(estimate: Estimate, units: Array) -> pd.Index:
    """From clusters' codes or rows' positions, an index named for its kind. Bare rows are counted from 1."""
    sample, sampling = estimate.sample, estimate.sample.sampling
    if sampling.clusters:
        labels = pd.Index(sampling.cluster_labels[units], name=sampling.clusters[0])
        are_positions = sampling.strata is not None and not sampling.strata.has_clusters
        return labels + 1 if are_positions and sample.index is None else labels
    return row_labels(estimate, units)


def row_labels(estimate: Estimate, rows: Array) -> pd.Index:
    index = estimate.sample.index
    if estimate.sample.sampling.group:
        return estimate.sample.labels_of_groups(rows)
    labels = pd.Index(rows + 1) if index is None else index[rows].to_flat_index()
    return labels.rename(labels.name or estimate.model.observations.removesuffix("s"))
