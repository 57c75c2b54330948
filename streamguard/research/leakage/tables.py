"""Formats leakage results as tables."""

from collections.abc import Sequence

from streamguard.research.evaluation.results import Table
from streamguard.research.leakage.metrics import LeakageResult


def build_leakage_tables(results: Sequence[LeakageResult]) -> list[Table]:
    """Return the tables of leakage, mean cosines and distances, each with one row per result."""
    leakage_table = Table(
        "Leakage",
        "The index is 0 for a perfect conversion and 1 for no conversion. The poster's L is 1 for a perfect conversion "
        "and 0 for no conversion, with a pole between. Intervals are 95%. Another encoder, or a human listener, may "
        "detect more leakage.",
    )
    mean_table = Table("Mean cosines", "No clip is compared with itself or with its own conversion.")
    distance_table = Table("Earth mover's distances", "Between the distributions of those cosines.")
    for result in results:
        labels = {"Encoder": result.encoder, "Group": result.group}
        counts = {"Speakers": str(result.speakers), "Clips": str(result.clips)}
        leakage_table.rows.append(labels | counts | {"Index": str(result.index), "L": str(result.poster_l)})
        mean_table.rows.append(labels | {name: str(mean) for name, mean in result.means.items()})
        distance_table.rows.append(labels | {name: str(distance) for name, distance in result.distances.items()})
    return [leakage_table, mean_table, distance_table]
