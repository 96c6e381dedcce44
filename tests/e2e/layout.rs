//! The layout of the sources.
