// Sums the segments of a caching allocator, and joins their blocks to owners by address.
//
// It needs neither PyTorch nor CUDA: a segment is any type with the fields of c10's SegmentInfo that are read here.
// deepspeed_clean/memory/allocator.py has its twin in Python, and the tests hold the two to the same results.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace deepspeed_clean {

// An expandable segment maps and unmaps memory in pages of these sizes.
struct PageSizes {
    std::uint64_t small;
    std::uint64_t large;
};

struct Summary {
    std::uint64_t address = 0;
    std::uint64_t size = 0;
    std::uint64_t stream = 0;
    std::pair<std::uint64_t, std::uint64_t> private_pool{0, 0};
    bool large = false;
    bool expandable = false;
    std::uint64_t allocated = 0;
    std::uint64_t active = 0;  // Allocated, or freed while another stream may still use it.
    std::uint64_t largest_free = 0;
    std::uint64_t releasable = 0;  // What emptying the cache would return.
};

// The allocated block in which an owner's address lies.
struct Match {
    std::size_t owner;
    std::size_t segment;
    std::uint64_t size;
};

struct Result {
    std::vector<Summary> summaries;
    std::vector<Match> matches;
};

namespace detail {

using Owners = std::vector<std::pair<std::uint64_t, std::size_t>>;  // Address and index, sorted.

// The bytes in the whole pages between two offsets.
inline std::uint64_t whole_pages(std::uint64_t begin, std::uint64_t end, std::uint64_t page)
{
    const std::uint64_t first = (begin + page - 1) / page;
    const std::uint64_t last = end / page;
    return last > first ? (last - first) * page : 0;
}

template <typename Segment>
void add_segment(const Segment& segment, const Owners& owners, PageSizes pages, Result& result)
{
    Summary summary;
    summary.address = segment.address;
    summary.size = segment.total_size;
    summary.stream = reinterpret_cast<std::uintptr_t>(segment.stream);
    summary.private_pool = {segment.owner_private_pool_id.first, segment.owner_private_pool_id.second};
    summary.large = segment.is_large;
    summary.expandable = segment.is_expandable;

    const std::uint64_t page = summary.large ? pages.large : pages.small;
    auto owner = std::lower_bound(owners.begin(), owners.end(), Owners::value_type{summary.address, 0});
    std::uint64_t offset = 0, unused_from = 0, unused_pages = 0;
    for (const auto& block : segment.blocks) {
        const std::uint64_t end = offset + block.size;
        if (block.active) {
            summary.active += block.size;
        } else {
            summary.largest_free = std::max<std::uint64_t>(summary.largest_free, block.size);
        }
        if (block.allocated) {
            summary.allocated += block.size;
            // Most gaps are far smaller than a page, and a division costs more than the rest of this loop.
            if (offset - unused_from >= page) { unused_pages += whole_pages(unused_from, offset, page); }
            unused_from = end;
            while (owner != owners.end() && owner->first < summary.address + offset) { ++owner; }
            if (owner != owners.end() && owner->first < summary.address + end) {
                result.matches.push_back({owner->second, result.summaries.size(), block.size});
            }
        }
        offset = end;
    }

    // Emptying the cache first waits for other streams, so only allocated blocks hold memory back.
    // A private pool returns nothing while its CUDA graph or MemPool lives, and a snapshot does not tell if it does.
    if (summary.private_pool == std::pair<std::uint64_t, std::uint64_t>{0, 0}) {
        if (summary.allocated == 0) {
            summary.releasable = summary.size;
        } else if (summary.expandable) {
            summary.releasable = unused_pages + whole_pages(unused_from, offset, page);
        }
    }
    result.summaries.push_back(summary);
}

}  // namespace detail

// Summarises one device's segments, in the order given. Of several addresses in a block, the lowest gets the match.
template <typename Segment>
Result summarize(const std::vector<Segment>& segments,
                 int device,
                 const std::vector<std::uint64_t>& addresses,
                 PageSizes pages)
{
    detail::Owners owners;
    owners.reserve(addresses.size());
    for (std::size_t index = 0; index < addresses.size(); ++index) { owners.emplace_back(addresses[index], index); }
    std::sort(owners.begin(), owners.end());

    Result result;
    for (const Segment& segment : segments) {
        if (segment.device == device) { detail::add_segment(segment, owners, pages, result); }
    }
    return result;
}

}  // namespace deepspeed_clean
