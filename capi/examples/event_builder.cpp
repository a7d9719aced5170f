// An event builder of three sources and two builders, with a source and a sink of its own. The same function
// runs as a program on each simulated node, and as a thread on libfabric.
//
//     c++ -std=c++17 event_builder.cpp $(pkg-config --cflags --libs evfab) && ./a.out [sim | PROVIDER]
//
// With no argument it runs on the simulator, and then on tcp if libfabric is there. With the arguments
// PROVIDER FILE RANK it is one node of the run that FILE describes, beside `evfab events --run FILE --rank N`.

#include <evfab.hpp>

#include <array>
#include <atomic>
#include <future>
#include <iostream>

namespace {

constexpr std::size_t sources = 3, builders = 2;
constexpr std::uint64_t events = 10'007;

// Made-up samples, whose number and values follow from the event and the source.
using Samples = std::array<std::uint16_t, 64>;

std::size_t read_out(std::uint64_t id, std::size_t source, Samples &samples) {
    const std::size_t count = (id * 7 + source) % samples.size();
    for (std::size_t place = 0; place < count; place++)
        samples[place] = static_cast<std::uint16_t>(id + source * place);
    return count * sizeof samples[0];
}

class Detector : public evfab::SourceCallbacks {
public:
    explicit Detector(std::size_t rank) : rank_(rank) {}

    void fill(evfab::Packer &packer) override {
        while (packer.wanted() > 0) {
            const std::uint64_t id = packer.next_id();
            packer.push(id, samples_.data(), read_out(id, rank_, samples_));
        }
    }

private:
    std::size_t rank_;
    Samples samples_{};
};

// What all builders have seen.
struct Tally {
    std::atomic<std::uint64_t> events{0};
    std::atomic<std::uint64_t> sum_of_ids{0};
};

// Checks every byte. What it throws ends the run with that error.
class Filter : public evfab::SinkCallbacks {
public:
    explicit Filter(Tally &tally) : tally_(tally) {}

    void take(evfab::Block block) override {
        for (const evfab::BuiltEvent event : block) {
            if (event.integrity != EVFAB_WHOLE)
                throw std::runtime_error("event " + std::to_string(event.id) + " is not whole");
            for (const evfab_fragment &fragment : event.fragments) {
                const std::size_t size = read_out(event.id, fragment.source, expected_);
                if (fragment.len != size || std::memcmp(fragment.payload, expected_.data(), size) != 0) {
                    throw std::runtime_error("event " + std::to_string(event.id) + " has wrong samples");
                }
            }
            tally_.events++;
            tally_.sum_of_ids += event.id;
        }
    }

private:
    Tally &tally_;
    Samples expected_{};
};

// One process of the experiment. A node never calls the source or the sink that its role does not need.
evfab_stats be_node(const std::string &provider, const evfab::Config &config, std::size_t rank, Tally &tally) {
    evfab::Node node(evfab::Transport::open(provider), config, rank,
                     evfab::Source::of(std::make_unique<Detector>(rank)),
                     evfab::Sink::of(std::make_unique<Filter>(tally)));
    node.run();
    return node.stats();
}

evfab::Config configure(const std::vector<std::string> &addresses) {
    std::vector<evfab::Rank> ranks;
    for (const std::string &address : addresses) {
        ranks.push_back({address, ranks.size() < sources ? std::uint64_t{EVFAB_RANK_SOURCE} : EVFAB_RANK_BUILDER});
    }
    auto options = evfab::defaults<evfab_run_options>();
    options.end_id = events;
    options.block_events = 100;
    options.peer_timeout_ns = options.source_timeout_ns = 20'000'000'000;
    options.flags = EVFAB_RUN_CHECKSUMS | EVFAB_RUN_FAIL_ON_LOSS;
    return evfab::Config::of(ranks, options);
}

void check(const std::string &backend, const Tally &tally) {
    if (tally.events != events || tally.sum_of_ids != events * (events - 1) / 2) {
        throw std::runtime_error(std::to_string(tally.events) + " events were built, or not each once");
    }
    std::cout << backend << ": " << tally.events << " events were built and checked\n";
}

void on_simulator() {
    Tally tally;
    evfab::Simulation simulation(1);
    std::vector<std::string> addresses;
    for (std::size_t rank = 0; rank < sources + builders; rank++)
        addresses.push_back("node" + std::to_string(rank) + ":7000");
    const evfab::Config config = configure(addresses);
    for (std::size_t rank = 0; rank < sources + builders; rank++) {
        simulation.add_node("node" + std::to_string(rank));
        simulation.spawn("node" + std::to_string(rank), [&, rank] { be_node("any", config, rank, tally); });
    }
    simulation.run();
    check("sim", tally);
    std::cout << "sim: the trace hash is " << simulation.trace_hash() << '\n';
}

// On a cluster the addresses are known. Here the system picks free ports.
std::vector<std::string> free_addresses(const std::string &provider) {
    auto transport = evfab::Transport::open(provider);
    const std::string ip = transport.info().local_ip;
    std::vector<evfab::Acceptor> acceptors;
    std::vector<std::string> addresses;
    while (addresses.size() < sources + builders) {
        acceptors.push_back(transport.listen(ip.find(':') == ip.npos ? ip + ":0" : "[" + ip + "]:0"));
        addresses.push_back(acceptors.back().address());
    }
    return addresses;
}

void on_fabric(const std::string &provider) {
    Tally tally;
    const evfab::Config config = configure(free_addresses(provider));
    std::vector<std::future<evfab_stats>> nodes;
    for (std::size_t rank = 0; rank < config.rank_count(); rank++) {
        nodes.push_back(std::async(std::launch::async, [&, rank] { return be_node(provider, config, rank, tally); }));
    }
    for (auto &node : nodes) node.get();
    check(provider, tally);
}

void on_both() {
    on_simulator();
    try {
        on_fabric("tcp");
    } catch (const evfab::Error &error) {
        if (error.code() != EVFAB_UNAVAILABLE) throw;
        std::cout << "tcp is skipped: " << error.what() << '\n';
    }
}

}  // namespace

int main(int argc, char **argv) try {
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (words.empty()) {
        on_both();
    } else if (words.size() == 1) {
        words[0] == "sim" ? on_simulator() : on_fabric(words[0]);
    } else if (words.size() == 3 && !words[2].empty() &&
               words[2].find_first_not_of("0123456789") == std::string::npos) {
        Tally tally;
        const evfab_stats stats = be_node(words[0], evfab::Config::load(words[1]), std::stoul(words[2]), tally);
        std::cout << stats.fragments_read << " fragments read, " << stats.events_built << " events built\n";
    } else {
        throw std::invalid_argument("usage: event_builder [sim | PROVIDER | PROVIDER FILE RANK]");
    }
} catch (const std::exception &error) {
    std::cerr << "event_builder: " << error.what() << '\n';
    return 1;
}
