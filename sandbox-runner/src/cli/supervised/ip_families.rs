//! Finds the IP families in which this network namespace can send packets to other hosts.
//!
//! A Pod's status is not enough: EKS adds an egress interface for the other family, which the status does not list.
//! gVisor provides both of the files that are read here, but leaves `/proc/net/ipv6_route` empty.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::{fs, io};

use runner_protocol::IpFamily;

/// A family whose file cannot be read counts as usable, unless the kernel has no IPv6 at all.
pub fn list_usable_families() -> BTreeSet<IpFamily> {
    let mut families = BTreeSet::new();
    if fs::read_to_string("/proc/net/route").ok().is_none_or(|table| has_ipv4_route(&table)) {
        families.insert(IpFamily::V4);
    }
    let has_ipv6 = match fs::read_to_string("/proc/net/if_inet6") {
        Ok(table) => has_ipv6_address(&table),
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    };
    if has_ipv6 {
        families.insert(IpFamily::V6);
    }
    families
}

/// Each line after the header starts with a route's interface.
fn has_ipv4_route(table: &str) -> bool {
    table.lines().skip(1).filter_map(|line| line.split_whitespace().next()).any(|interface| interface != "lo")
}

/// Each line starts with an address in 32 hexadecimal digits. Every interface has a link-local one.
fn has_ipv6_address(table: &str) -> bool {
    let addresses = table.lines().filter_map(|line| u128::from_str_radix(line.split_whitespace().next()?, 16).ok());
    addresses.map(Ipv6Addr::from).any(|address| !address.is_loopback() && !address.is_unicast_link_local())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_on_any_interface_but_loopback_makes_ipv4_usable() {
        let header = "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT\n";
        assert!(!has_ipv4_route(header));
        assert!(!has_ipv4_route(&format!("{header}lo\t0000007F\t00000000\t0001\t0\t0\t0\t000000FF\t0\t0\t0\n")));
        assert!(has_ipv4_route(&format!("{header}v4if0\t00000000\t01ACFEA9\t0003\t0\t0\t0\t00000000\t0\t0\t0\n")));
    }

    #[test]
    fn loopback_and_link_local_addresses_do_not_make_ipv6_usable() {
        let local_lines = "00000000000000000000000000000001 01 80 10 80       lo\n\
                           fe80000000000000a8c1abfffe123456 02 40 20 80     eth0\n";
        assert!(!has_ipv6_address(local_lines));
        assert!(has_ipv6_address(&format!("{local_lines}fd000000000000000000000000ac0002 03 76 00 80    v6if0\n")));
    }
}
