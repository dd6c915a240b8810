//! `doctor`: checks everything that an environment needs, and suggests a fix for each failed check.
//!
//! - `operator_checks` read the operator's Deployment and the environment's `Ready` condition.
//! - `dry_run_checks` submit a session's PVC and Pod as dry runs, and `platform_checks` interpret the response.
//! - `probe_pod` starts a real Pod, and `network_policy_check` a second one.

mod dry_run_checks;
mod finding;
mod network_policy_check;
mod operator_checks;
mod platform_checks;
mod probe_pod;

use std::time::Duration;

use anyhow::{Result, ensure};

use self::{
    dry_run_checks::{check_dry_runs, report_invalid_spec},
    finding::{Finding, Verdict},
    operator_checks::{
        check_base_url, check_key, check_operator, check_profiles, check_ready_condition, wait_for_ready_condition,
    },
    probe_pod::{ProbePod, skip_probe_checks},
};
use super::{
    connection::Connection,
    output::{OutputFormat, print_json},
};
use crate::builders::{Owner, Template};

#[derive(clap::Args)]
pub struct Options {
    /// The environment's name or ID [default: the only environment in the namespace]
    environment: Option<String>,
    /// How long to wait for the probe Pod
    #[arg(long, default_value = "3m", value_parser = runner_protocol::parse_duration)]
    timeout: Duration,
    /// The output format
    #[arg(short, long, value_enum, default_value = "text")]
    output: OutputFormat,
}

pub async fn run(connection: &Connection, options: Options) -> Result<()> {
    let findings = run_checks(connection, &options).await?;
    match options.output {
        OutputFormat::Json => print_json(&findings)?,
        OutputFormat::Text => findings.iter().try_for_each(Finding::print)?,
    }
    let failed_checks: Vec<_> =
        findings.iter().filter(|finding| finding.verdict == Verdict::Failed).map(|finding| finding.check).collect();
    ensure!(failed_checks.is_empty(), "these checks failed: {}", failed_checks.join(", "));
    Ok(())
}

async fn run_checks(connection: &Connection, options: &Options) -> Result<Vec<Finding>> {
    let environment = connection.find_environment(options.environment.as_deref()).await?;
    let release = connection.find_release().await?;
    let spec = release.config.environment_defaults.apply_to(&environment.spec);

    let operator_finding = check_operator(connection, &release).await?;
    let is_operator_running = operator_finding.is_ok();
    let ready = if is_operator_running { wait_for_ready_condition(connection, &environment).await? } else { None };
    let mut findings =
        vec![operator_finding, check_base_url(&spec, &release, ready.as_ref()), check_key(&spec, ready.as_ref())];

    match Template::new(&spec, &release.config, None) {
        Ok(template) => {
            let owner = Owner::Environment(&environment);
            let dry_run_findings = check_dry_runs(connection, &template, owner).await;
            let probe_findings = match dry_run_findings.iter().find(|finding| !finding.is_ok()) {
                Some(Finding { check, .. }) => skip_probe_checks(&format!("the {check} check did not pass")),
                None => {
                    let probe_pod = ProbePod { connection, release: &release, spec: &spec, is_operator_running };
                    probe_pod.run_checks(&template, owner, options.timeout).await?
                }
            };
            findings.extend(dry_run_findings.into_iter().chain(probe_findings));
        }
        Err(error) => {
            findings.extend(report_invalid_spec(&error).into_iter().chain(skip_probe_checks("the spec is invalid")));
        }
    }
    // The status is read again, because the operator may have validated the profiles during the checks above.
    let status = connection.find_environment(options.environment.as_deref()).await?.status.unwrap_or_default();
    findings.extend(check_profiles(status.list_profiles()));
    findings.push(check_ready_condition(ready.as_ref()));
    Ok(findings)
}
