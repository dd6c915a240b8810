//! Renders the CustomResourceDefinitions as YAML.

use kube::CustomResourceExt;
use serde_json::{Value, json};

use super::v1alpha1::{SandboxSession, SelfHostedEnvironment};

// Size limits for embedded Kubernetes types. Without them, the API server's cost estimate rejects the CEL rules.
const MAX_LIST_ITEMS: u32 = 64;
const MAX_NAME_LENGTH: u32 = 253;
const MAX_PATH_LENGTH: u32 = 1024;
const MAX_QUANTITY_LENGTH: u32 = 32;
/// A schema's bounds are 64-bit floats, which represent every integer up to this one.
const MAX_EXACT_INTEGER: i64 = (1 << 53) - 1;
const QUANTITY_PATTERN: &str = r"^[+]?([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$";

/// Renders both CRDs as one YAML stream.
pub fn render_crds_yaml() -> Result<String, serde_yaml::Error> {
    let documents = build_crds().iter().map(serde_yaml::to_string).collect::<Result<Vec<_>, _>>()?;
    Ok(documents.join("---\n"))
}

fn build_crds() -> [Value; 2] {
    [build_environment_crd(), build_session_crd()].map(|mut crd| {
        add_integer_bounds(&mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]);
        crd
    })
}

fn build_environment_crd() -> Value {
    let mut crd = json!(SelfHostedEnvironment::crd());
    let fields = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"];
    for (_, field) in iter_properties(&mut fields["podTemplate"]) {
        constrain_embedded_type(field);
    }
    for name in ["resources", "affinity", "tolerations"] {
        constrain_embedded_type(&mut fields["profiles"]["items"]["properties"][name]);
    }
    for name in ["env", "envFrom", "volumeMounts", "resources"] {
        constrain_embedded_type(&mut fields["hooks"]["properties"][name]);
    }
    constrain_quantity(&mut fields["workspace"]["properties"]["size"]);
    crd
}

fn build_session_crd() -> Value {
    let mut crd = json!(SandboxSession::crd());
    // The status is not a subresource; `v1alpha1::session` explains why.
    crd["spec"]["versions"][0]["subresources"] = json!({});
    crd
}

fn iter_properties(schema: &mut Value) -> impl Iterator<Item = (&String, &mut Value)> {
    schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten()
}

/// Adds size limits to the schema of an embedded Kubernetes type, and removes the descriptions of its fields. With
/// those, the CRD would not fit in the annotation that client-side `kubectl apply` writes.
fn constrain_embedded_type(schema: &mut Value) {
    let constrain_child = |child: &mut Value| {
        if let Some(keywords) = child.as_object_mut() {
            keywords.remove("description");
            constrain_embedded_type(child);
        }
    };
    if schema["type"] == "array" {
        schema["maxItems"] = MAX_LIST_ITEMS.into();
    }
    for (name, child) in iter_properties(schema) {
        match name.as_str() {
            "name" | "secretName" | "audience" if child["type"] == "string" => {
                child["maxLength"] = MAX_NAME_LENGTH.into();
            }
            "mountPath" => child["maxLength"] = MAX_PATH_LENGTH.into(),
            "limits" | "requests" => constrain_quantity(&mut child["additionalProperties"]),
            "sizeLimit" => constrain_quantity(child),
            "port" if child["x-kubernetes-int-or-string"] == true => {
                child["minimum"] = 0.into();
                child["maximum"] = u16::MAX.into();
            }
            // Kubernetes allows only these fields in the metadata of an ephemeral volume's PVC.
            "metadata" => {
                if let Some(fields) = child["properties"].as_object_mut() {
                    fields.retain(|name, _| name == "labels" || name == "annotations");
                }
            }
            _ => {}
        }
        constrain_child(child);
    }
    for keyword in ["items", "additionalProperties"] {
        if let Some(child) = schema.get_mut(keyword) {
            constrain_child(child);
        }
    }
}

/// Bounds each integer in `schema` by its Rust type. The API server ignores an integer's `format`, so it would store
/// values that the operator cannot deserialize.
fn add_integer_bounds(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    if keywords.get("type").is_some_and(|type_name| type_name == "integer") {
        let (minimum, maximum): (i64, i64) = match keywords.get("format").and_then(Value::as_str) {
            Some("int32") => (i32::MIN.into(), i32::MAX.into()),
            Some("uint32") => (0, u32::MAX.into()),
            _ => (-MAX_EXACT_INTEGER, MAX_EXACT_INTEGER),
        };
        keywords.entry("minimum").or_insert(minimum.into());
        keywords.entry("maximum").or_insert(maximum.into());
    }
    iter_properties(schema).for_each(|(_, child)| add_integer_bounds(child));
    for keyword in ["items", "additionalProperties"] {
        if let Some(child) = schema.get_mut(keyword) {
            add_integer_bounds(child);
        }
    }
}

fn constrain_quantity(schema: &mut Value) {
    schema["pattern"] = QUANTITY_PATTERN.into();
    schema["maxLength"] = MAX_QUANTITY_LENGTH.into();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_crd_fits_the_annotation_of_client_side_apply() {
        for crd in build_crds() {
            assert!(crd.to_string().len() < 256 * 1024 / 2);
        }
    }

    /// Lists the scalars and lists that have a default. An item of a list is never merged, so items are skipped.
    fn list_defaulted_fields(schema: &mut Value, path: &str) -> Vec<String> {
        if schema["type"] != "object" {
            return schema.get("default").map(|_| path.to_owned()).into_iter().collect();
        }
        iter_properties(schema)
            .flat_map(|(name, child)| list_defaulted_fields(child, &format!("{path}.{name}")))
            .collect()
    }

    #[test]
    fn only_the_fields_that_other_programs_read_have_a_schema_default() {
        let mut crd = build_environment_crd();
        let spec = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
        assert_eq!(list_defaulted_fields(spec, "spec"), ["spec.maxSessions", "spec.network.enforcement"]);
        assert_eq!(spec["properties"]["network"]["default"], json!({"enforcement": "Required"}));
        assert_eq!(spec["properties"]["workspace"]["default"], json!({}));
    }

    #[test]
    fn no_unquoted_string_is_one_that_kubectl_reads_as_a_boolean() {
        for line in render_crds_yaml().unwrap().lines() {
            let scalar = line.rsplit([':', '-']).next().unwrap().trim().to_lowercase();
            assert!(!["y", "n", "yes", "no", "on", "off"].contains(&scalar.as_str()), "{line}");
        }
    }
}
