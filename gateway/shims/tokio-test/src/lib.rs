//! Pingora implements its traits for this one type in every build, but uses it only in its tests.

pub mod io {
    pub struct Mock;
}
