//! A deterministic, fault-injecting simulator backend for evfab.
