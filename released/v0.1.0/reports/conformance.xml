<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="evfab conformance" tests="1" failures="0" errors="0" skipped="0" time="0.002">
  <testsuite name="sim" tests="1" failures="0" errors="0" skipped="0" time="0.002" timestamp="2026-12-27T14:10:22">
    <testcase classname="sim" name="sends_complete_once_with_their_buffer_and_token" time="0.002"></testcase>
  </testsuite>
</testsuites>
