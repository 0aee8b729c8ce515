"""Runs small, independent launches concurrently on one stream, such as the three gradients of a linear layer.

With Hopper's programmatic dependent launch (PDL), a kernel starts before the previous one ends, and waits for it before
accessing memory. If its `wait_at_entry` parameter is 0, it waits at exit instead: the two run concurrently, and still
complete in stream order. Independence is derived from each task's `output_names`.
"""

from collections.abc import Sequence

from tileweld.hardware.properties import DeviceProperties
from tileweld.planning.arguments import DynamicInt
from tileweld.planning.plan import WAIT_AT_ENTRY, Launch


def group_launches(launches: Sequence[Launch], device: DeviceProperties) -> list[list[Launch]]:
    """Split `launches` into consecutive groups that run concurrently. Memory must not be reused within a group."""
    groups: list[list[Launch]] = []
    for launch in launches:
        if groups and _can_join_group(launch, groups[-1], device):
            index = launch.kernel.arg_names.index(WAIT_AT_ENTRY)
            arguments = (*launch.arguments[:index], DynamicInt(0), *launch.arguments[index + 1 :])
            groups[-1].append(launch._replace(arguments=arguments))
        else:
            groups.append([launch])
    return groups


def _can_join_group(launch: Launch, group: list[Launch], device: DeviceProperties) -> bool:
    return (
        launch.options.get("launch_pdl", False)
        and WAIT_AT_ENTRY in launch.kernel.arg_names
        and device.max_workspace_bytes > 0
        and all(other.is_triton and launch.is_independent_of(other) for other in group)
        # A larger launch fills the GPU alone, so grouping would only extend the lifetime of its temporaries.
        and all(member.get_accessed_bytes() < 2 * device.l2_bytes for member in (launch, group[-1]))
    )
