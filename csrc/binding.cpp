// Runs segments.h on the live CUDA caching allocator.
//
// It includes c10 and pybind11 alone: <torch/extension.h> would make the build several times longer.
#include <c10/cuda/CUDACachingAllocator.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/version.h>

#include "segments.h"

namespace py = pybind11;

namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

// From PyTorch 2.11 on, a snapshot can leave out the recorded history. The first overload is taken if it compiles.
template <typename Allocator>
auto take_snapshot(Allocator* from, int) -> decltype(from->snapshot({0, 0}, false))
{
    return from->snapshot({0, 0}, /*include_traces=*/false);
}

template <typename Allocator>
auto take_snapshot(Allocator* from, long)
{
    return from->snapshot();
}

py::tuple summarize(int device,
                    const std::vector<std::uint64_t>& addresses,
                    std::uint64_t small_page,
                    std::uint64_t large_page)
{
    if (small_page == 0 || large_page == 0) { throw py::value_error("Page sizes must be positive."); }
    deepspeed_clean::Result result;
    {
        // Another thread may hold the allocator's lock while it waits for the interpreter's.
        py::gil_scoped_release unlocked;
        const auto snapshot = take_snapshot(allocator::get(), 0);
        result = deepspeed_clean::summarize(snapshot.segments, device, addresses, {small_page, large_page});
    }
    py::list summaries, matches;
    for (const auto& each : result.summaries) {
        summaries.append(py::make_tuple(each.address,
                                        each.size,
                                        each.stream,
                                        each.private_pool,
                                        each.large,
                                        each.expandable,
                                        each.allocated,
                                        each.active,
                                        each.largest_free,
                                        each.releasable));
    }
    for (const auto& each : result.matches) { matches.append(py::make_tuple(each.owner, each.segment, each.size)); }
    return py::make_tuple(summaries, matches);
}

}  // namespace

PYBIND11_MODULE(_segments, module)
{
    module.def("summarize", &summarize);
    // The allocator's structures change between releases, so the loader checks this.
    module.attr("torch_version") = py::make_tuple(TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR, TORCH_VERSION_PATCH);
}
