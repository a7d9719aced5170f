// Tests the application on a simulated cluster. To replay one run of a sweep:
//
//     EVFAB_SEED=7 build/run_log_test --gtest_filter=RunLog.LosesNothing

#include "run_log.hpp"

#include <gtest/gtest.h>

#include <numeric>

namespace {

using namespace std::chrono_literals;
using run_log::Resume;

constexpr std::uint32_t entries = 101;

// One run, in which channels break. It throws unless the log ends up with each entry once.
void log_through_faults(evfab::Simulation &simulation, Resume resume) {
    std::vector<std::uint32_t> log, expected(entries);
    std::iota(expected.begin(), expected.end(), 0);
    simulation.add_node("log");
    simulation.add_node("reporter");
    simulation.chaos(200us, "channel-error completion-error late-completion busy");
    simulation.spawn("log", [&] { run_log::keep("log:7000", log); }, EVFAB_PROGRAM_BACKGROUND);
    simulation.spawn("reporter", [&] {
        run_log::report("log:7000", entries, resume);
        evfab::sleep(10ms);
    });
    simulation.run();
    if (log != expected)
        throw std::runtime_error("the log has " + std::to_string(log.size()) + " entries, or not each once");
}

std::optional<evfab::Simulation::Failure> sweep(std::uint64_t first_seed, std::uint64_t seeds, Resume resume) {
    auto options = evfab::defaults<evfab_sweep_options>();
    options.first_seed = first_seed;
    options.seeds = seeds;
    // Over verbs, a close that succeeds means that the adapter has filled the log's receives.
    options.profile = "sim:verbs";
    return evfab::Simulation::sweep(options,
                                    [&](evfab::Simulation &simulation) { log_through_faults(simulation, resume); });
}

TEST(RunLog, LosesNothing) {
    const auto failure = sweep(0, 200, Resume::where_the_log_is);
    EXPECT_FALSE(failure) << failure->report;
}

TEST(RunLog, ASweepFindsThePlantedBugAndItsSeedReplaysIt) {
    const auto failure = sweep(0, 200, Resume::after_the_last_completion);
    ASSERT_TRUE(failure);
    EXPECT_NE(failure->report.find("or not each once"), std::string::npos);
    EXPECT_NE(failure->report.find("EVFAB_SEED=" + std::to_string(failure->seed)), std::string::npos);

    const auto again = sweep(failure->seed, 1, Resume::after_the_last_completion);
    ASSERT_TRUE(again);
    const auto cause = [](const std::string &report) { return report.substr(0, report.find("Replay")); };
    EXPECT_EQ(cause(again->report), cause(failure->report));
    EXPECT_FALSE(sweep(failure->seed, 1, Resume::where_the_log_is));
}

TEST(RunLog, ASeedGivesTheSameTraceOnEveryRun) {
    const auto trace = [](std::uint64_t seed) {
        evfab::Simulation simulation(seed);
        log_through_faults(simulation, Resume::where_the_log_is);
        return simulation.trace_hash();
    };
    for (std::uint64_t seed = 0; seed < 10; seed++) {
        EXPECT_EQ(trace(seed), trace(seed));
        EXPECT_NE(trace(seed), trace(seed + 1));
    }
}

}  // namespace
