//! A test's policy, put together from pieces of YAML.

use serde_yaml::Value;

use super::{Mock, RedisServer};

/// Starts out on free loopback ports, trusting the mocks' CA.
#[derive(Clone)]
pub struct Policy(Value);

impl Policy {
    pub fn new(yaml: &str) -> Policy {
        let server = "server:
            listen: 127.0.0.1:0
            admin: 127.0.0.1:0
            upstream_ca: mock-ca.pem";
        Policy(parse(server)).with(yaml)
    }

    /// One provider, `api`, whose `base_url` is the mock and whose other keys are `yaml`.
    pub fn api(mock: &Mock, yaml: &str) -> Policy {
        Policy::new("").provider("api", mock, yaml)
    }

    /// Adds a provider whose `base_url` is the mock, or lays more keys over it.
    pub fn provider(mut self, name: &str, mock: &Mock, yaml: &str) -> Policy {
        let provider = &mut self.0["providers"][name];
        provider["base_url"] = mock.url("").into();
        merge(provider, parse(yaml));
        self
    }

    /// Makes this the policy of a node that shares `redis`. The timeout is long, so that a busy
    /// test machine does not look like a failed store.
    pub fn sharing(self, redis: &RedisServer) -> Policy {
        let store = format!("{{ url: '{}', timeout: 5s }}", redis.url());
        self.with(&format!("server: {{ secret: the-secret-of-every-node, store: {store} }}"))
    }

    /// Lays `yaml` over the whole policy: maps merge, `null` removes, anything else replaces.
    pub fn with(mut self, yaml: &str) -> Policy {
        merge(&mut self.0, parse(yaml));
        self
    }

    pub fn text(&self) -> String {
        serde_yaml::to_string(&self.0).expect("YAML")
    }
}

fn parse(yaml: &str) -> Value {
    match serde_yaml::from_str(yaml) {
        Ok(Value::Null) => Value::Mapping(Default::default()),
        Ok(value) => value,
        Err(error) => panic!("{error} in the test's policy:\n{yaml}"),
    }
}

fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Mapping(base), Value::Mapping(over)) => {
            for (key, value) in over {
                if !value.is_null() || base.shift_remove(&key).is_none() {
                    merge(base.entry(key).or_insert(Value::Null), value);
                }
            }
        }
        (base, over) => *base = over,
    }
}
