//! Links, a mesh, and readout and builder units for event builders on evfab.
