//! Generates random specs from the CRD's schema, so that a new field is covered as soon as it exists.

use std::collections::HashMap;

use fastrand::Rng;
use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// A field gets the first of these that its schema accepts, unless it accepts a plain name.
const ORDINARY_STRINGS: [&str; 4] = ["30s", "2Gi", "/data", "http://127.0.0.1:8000/mcp"];
const EXTREME_STRINGS: [&str; 32] = [
    "",
    " ",
    "a",
    "\0",
    "/a\0b",
    "$(HOME)$$$",
    "会话\u{202e}\n\"",
    "sandbox-work",
    "SANDBOX_RUNNER_HOOKS",
    "0s",
    "0d",
    "0.001ms",
    "5m",
    "300.001s",
    "7d",
    "1.5h0.001d",
    "999999h999999h999999h999999h",
    "99999d99999d99999d99999.999d",
    "0",
    "1n",
    "9999999999999999999999999999Ei",
    "1e999999999",
    "1e-999999999",
    "http://user:password@localhost",
    "http://[",
    "https://localhost:99999",
    "0.0.0.0/0",
    "::/0",
    "10.0.0.1/33",
    "0000-01-01T00:00:00+23:59",
    "9999-12-30T22:00:00Z",
    "9999-12-31T23:59:59Z",
];
const MAP_KEYS: [&str; 5] = ["cpu", "memory", "ephemeral-storage", "env", "karpenter.sh/do-not-disrupt"];

#[derive(Clone, Copy, PartialEq)]
pub enum Conformance {
    /// Every value satisfies the schema. Of the CEL rules, only those that are one regular expression are evaluated,
    /// so the specs are a superset of what the API server and the chart accept.
    Schema,
    /// Some values have the wrong type or break the schema's limits.
    Malformed,
}

pub struct SpecGenerator {
    conformance: Conformance,
    regexes: HashMap<String, Regex>,
    rng: Rng,
    /// The probability that a value in the current spec is extreme.
    extreme_probability: f64,
}

/// The schema of an environment's `spec`.
pub fn load_spec_schema() -> Value {
    let yaml = sandbox_operator::crd::render_crds_yaml().unwrap();
    let mut crd = Value::deserialize(serde_yaml::Deserializer::from_str(&yaml).next().unwrap()).unwrap();
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"].take()
}

impl SpecGenerator {
    pub fn new(conformance: Conformance) -> Self {
        Self { conformance, regexes: HashMap::new(), rng: Rng::with_seed(0), extreme_probability: 0.0 }
    }

    pub fn generate_spec(&mut self, schema: &Value, seed: u64) -> Value {
        self.rng.seed(seed);
        self.extreme_probability = self.rng.choice([0.02, 0.05, 0.1, 0.6]).unwrap();
        self.generate_value(schema, "spec")
    }

    fn generate_value(&mut self, schema: &Value, field_name: &str) -> Value {
        let is_extreme = self.rng.f64() < self.extreme_probability;
        if is_extreme && self.conformance == Conformance::Malformed && self.rng.u8(..8) == 0 {
            return self
                .rng
                .choice([json!(null), json!(-1), json!(1e300), json!(u64::MAX), json!([]), json!({})])
                .unwrap();
        }
        if let Some(values) = schema["enum"].as_array() {
            return self.rng.choice(values).unwrap().clone();
        }
        match schema["type"].as_str() {
            Some("object") => self.generate_object(schema),
            Some("array") => {
                let min_length = schema["minItems"].as_u64().unwrap_or(u64::from(!is_extreme));
                let length = self.rng.u64(min_length..=2);
                (0..length).map(|_| self.generate_value(&schema["items"], field_name)).collect()
            }
            Some("boolean") => self.rng.bool().into(),
            Some("integer") => self.generate_integer(schema),
            // An integer or a string.
            None if is_extreme && self.rng.bool() => self.generate_integer(schema),
            _ if is_extreme => self.generate_extreme_string(schema).into(),
            _ if field_name == "cidr" => "10.0.0.0/8".into(),
            _ => self.generate_ordinary_string(schema).into(),
        }
    }

    fn generate_object(&mut self, schema: &Value) -> Value {
        let mut fields = Map::new();
        if let Some(properties) = schema["properties"].as_object() {
            let required_names = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
            let probability = (8.0 / properties.len() as f64).min(0.5);
            for (name, property) in properties {
                if required_names.iter().any(|required| required == name) || self.rng.f64() < probability {
                    fields.insert(name.clone(), self.generate_value(property, name));
                }
            }
            // Most MCP servers and network peers should have exactly one kind of address, or few specs would be valid.
            if self.rng.f64() >= self.extreme_probability {
                for (name, alternatives) in
                    [("url", &["command"][..]), ("cidr", &["namespaceSelector", "podSelector"][..])]
                {
                    if let Some(property) = properties.get(name) {
                        fields.remove(name);
                        if !alternatives.iter().any(|alternative| fields.contains_key(*alternative)) {
                            fields.insert(name.into(), self.generate_value(property, name));
                        }
                    }
                }
            }
        } else if let Some(value_schema) = schema.get("additionalProperties") {
            for key in MAP_KEYS {
                if self.rng.bool() {
                    fields.insert(key.into(), self.generate_value(value_schema, key));
                }
            }
        }
        fields.into()
    }

    /// The API server stores any 64-bit integer that the schema does not exclude.
    fn generate_integer(&mut self, schema: &Value) -> Value {
        let get_bound = |keyword: &str, default| schema[keyword].as_f64().map_or(default, |bound| bound as i64);
        let (minimum, maximum) = (get_bound("minimum", i64::MIN), get_bound("maximum", i64::MAX));
        self.rng.choice([minimum, maximum, 1_i64.clamp(minimum, maximum)]).unwrap().into()
    }

    fn generate_ordinary_string(&mut self, schema: &Value) -> String {
        let name = format!("name-{}", self.rng.u32(..));
        let mut candidates = [name.as_str()].into_iter().chain(ORDINARY_STRINGS);
        let text = candidates.find(|text| self.accepts_string(schema, text));
        text.unwrap_or_else(|| panic!("ORDINARY_STRINGS has no value for {schema}")).into()
    }

    fn generate_extreme_string(&mut self, schema: &Value) -> String {
        for _ in 0..100 {
            let text = match self.rng.u8(..60) {
                // Around Linux's limit on one variable, before and after escaping.
                0 => format!("/{}", self.rng.choice(["x", "$", "\""]).unwrap().repeat(self.rng.usize(60_000..140_000))),
                _ => self.rng.choice(EXTREME_STRINGS).unwrap().to_owned(),
            };
            // Arbitrary text in a duration fails to deserialize, which would leave nothing else to test.
            let is_unconstrained = self.conformance == Conformance::Malformed && self.rng.u8(..4) == 0;
            if is_unconstrained || self.accepts_string(schema, &text) {
                return text;
            }
        }
        self.generate_ordinary_string(schema)
    }

    fn accepts_string(&mut self, schema: &Value, text: &str) -> bool {
        let lengths = schema["minLength"].as_u64().unwrap_or(0)..=schema["maxLength"].as_u64().unwrap_or(u64::MAX);
        let rules = schema["x-kubernetes-validations"].as_array().into_iter().flatten();
        let rule_patterns =
            rules.filter_map(|rule| rule["rule"].as_str()?.strip_prefix("self.matches('")?.strip_suffix("')"));
        lengths.contains(&(text.chars().count() as u64))
            && rule_patterns.chain(schema["pattern"].as_str()).all(|pattern| {
                self.regexes.entry(pattern.into()).or_insert_with(|| Regex::new(pattern).unwrap()).is_match(text)
            })
    }
}
