// Runs csrc/segments.h on segments read from standard input, so that it can be tested without a GPU.
#include <iostream>

#include "segments.h"

struct Block {
    std::size_t size;
    bool allocated;
    bool active;
};

struct Segment {
    int device;
    std::size_t address;
    std::size_t total_size;
    void* stream;
    std::pair<unsigned long long, unsigned long long> owner_private_pool_id;
    bool is_large;
    bool is_expandable;
    std::vector<Block> blocks;
};

template <typename Number = std::uint64_t>
Number next()
{
    Number number{};
    std::cin >> number;
    return number;
}

int main()
{
    for (int device; std::cin >> device;) {
        const deepspeed_clean::PageSizes pages{next(), next()};
        std::vector<std::uint64_t> addresses(next());
        for (auto& address : addresses) { address = next(); }
        std::vector<Segment> segments(next());
        for (auto& segment : segments) {
            segment = {next<int>(), next(), next(), reinterpret_cast<void*>(next()), {next(), next()},
                       next<bool>(), next<bool>(), std::vector<Block>(next())};
            for (auto& block : segment.blocks) { block = {next(), next<bool>(), next<bool>()}; }
        }
        const auto result = deepspeed_clean::summarize(segments, device, addresses, pages);
        for (const auto& s : result.summaries) {
            std::cout << s.address << ' ' << s.size << ' ' << s.stream << ' ' << s.private_pool.first << ' '
                      << s.private_pool.second << ' ' << s.large << ' ' << s.expandable << ' ' << s.allocated << ' '
                      << s.active << ' ' << s.largest_free << ' ' << s.releasable << ' ';
        }
        for (const auto& m : result.matches) { std::cout << m.owner << ' ' << m.segment << ' ' << m.size << ' '; }
        std::cout << '\n';
    }
}
