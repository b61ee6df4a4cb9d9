//! `zwerm up`: installs and starts an agent on each host, has them meet, and checks the result.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use futures::StreamExt;
use futures::future::join_all;
use serde_json::{Value, json};
use zwerm_core::cluster::{NodeName, Role, count, list};
use zwerm_net::dial_as_console;
use zwerm_proto::host::{Autostart, Change, HostAction, HostReply, Started};
use zwerm_proto::units::parse_address;
use zwerm_proto::{Failure, FailureKind};

use super::meeting::Meeting;
use super::names::{self, Target};
use super::programs::Programs;
use super::progress::Progress;
use super::remote::{self, CONCURRENCY};
use crate::client::{
    Access, Connection, Context, Host, HostList, Session, Subscription, combine_failures,
};
use crate::commands::cluster::{MAX_ADDRESSES, parse_cluster_name};
use crate::commands::doctor;
use crate::options::GlobalOptions;
use crate::output;

const DEFAULT_CLUSTER: &str = "main";
/// How long this machine tries an agent's address, before it settles for ssh.
const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the agents get to find their ways to each other.
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);
const CHECK_INTERVAL: Duration = Duration::from_millis(300);

/// Make a cluster of hosts that you can reach by ssh, add hosts to it, or upgrade them
#[derive(Args)]
#[command(after_help = "\
It needs no root. It copies the programs, starts an agent on each host, and writes your context.

Example:
  zwerm up gpu1 gpu2 ada@10.0.0.7:2222")]
pub struct Up {
    /// As ssh takes them [default: all that are up already]
    #[arg(value_name = "[USER@]HOST")]
    hosts: Vec<String>,
    /// The name of a new cluster [default: main]
    #[arg(long, value_name = "CLUSTER", value_parser = parse_cluster_name)]
    name: Option<String>,
    /// In place of ~/.ssh/config; it is remembered
    #[arg(long, value_name = "FILE")]
    ssh_config: Option<PathBuf>,
    /// A setting for those agents, kept for later starts
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

/// A host whose agent runs.
struct Running {
    host: Host,
    started: Started,
    /// An address at which this machine has reached it.
    direct_address: Option<String>,
}

impl Up {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        global.check_writable()?;
        let programs = Programs::find()?;
        let mut context = self.context(global)?;
        let list = HostList::load(&context)?;
        let known = &list.hosts;
        let targets = names::targets(&context, &list, &self.hosts, self.ssh_config.as_deref())?;
        if targets.is_empty() {
            bail!(
                Failure::usage("no host is named, and none is up").hint("write `zwerm up HOST...`")
            );
        }
        // The authority's key is on disk before any node depends on it.
        context.save()?;

        let mut running = Vec::new();
        let mut failures = BTreeMap::new();
        for (target, result) in targets
            .iter()
            .zip(self.start_all(&context, &programs, &targets).await)
        {
            match result {
                Ok(host) => running.push(host),
                Err(error) => {
                    drop(failures.insert(target.node.clone(), Failure::from_chain(error.as_ref())))
                }
            }
        }
        // New hosts go in the order in which they were named, since the first become the gateways.
        let is_new = |host: &Host| known.iter().all(|old| old.folder != host.folder);
        let place = |host: &Host| {
            targets
                .iter()
                .position(|it| it.folder == host.folder && is_new(host))
        };
        HostList::update(&context, |hosts| hosts.sort_by_key(place))?;
        if !running.is_empty() {
            failures.extend(connect(&mut context, &programs, &running).await?);
            running.retain(|it| !failures.contains_key(&it.host.node));
        }
        let checked = check(&context, &running).await;
        let nodes = checked.as_ref().ok().filter(|_| failures.is_empty());
        report(global, &context, &running, nodes.copied());
        let of_hosts = failures.into_iter().map(|(node, failure)| Failure {
            message: format!("{node}: {}", failure.message),
            ..failure
        });
        Ok(combine_failures(of_hosts.chain(checked.err()))?)
    }

    /// The user's context, or that of a new cluster. Nothing is written yet.
    fn context(&self, global: &GlobalOptions) -> Result<Context> {
        let path = global.context_path()?;
        if !path.metadata().is_ok_and(|file| file.len() > 0) {
            return Ok(Context::for_new_cluster(
                &path,
                self.name.as_deref().unwrap_or(DEFAULT_CLUSTER),
                Vec::new(),
            ));
        }
        let mut context = Context::load(&path)?;
        let identity = context.credential.identity().clone();
        let is_local = path
            .with_file_name(crate::local_cluster::CONFIG_FILE)
            .exists();
        if is_local
            || self
                .name
                .as_ref()
                .is_some_and(|name| *name != identity.cluster)
        {
            let text = format!(
                "{} is the context of cluster \"{}\"",
                path.display(),
                identity.cluster
            );
            bail!(Failure::usage(text).hint(
                "give another cluster a context of its own, with --context FILE or ZWERM_CONTEXT"
            ));
        }
        let authority = context.authority()?;
        if !identity.can_launch {
            output::note(format!(
                "{} gets a new key, which has the right to launch",
                path.display()
            ));
            context.credential = authority.invite_launcher(None, &[]).accept(&identity.name);
        }
        Ok(context)
    }

    async fn start_all(
        &self,
        context: &Context,
        programs: &Programs,
        targets: &[Target],
    ) -> Vec<Result<Running>> {
        let progress = Progress::default();
        let start = |target| self.start(context, programs, target, &progress);
        let mut results: Vec<_> = futures::stream::iter(targets)
            .map(start)
            .buffered(CONCURRENCY)
            .collect()
            .await;
        // ssh's questions about new hosts' keys must come one at a time.
        let is_unknown =
            |result: &Result<Running>| result.as_ref().is_err_and(remote::is_unknown_host);
        let unknown: Vec<_> = (0..targets.len())
            .filter(|at| is_unknown(&results[*at]))
            .collect();
        if std::io::stdin().is_terminal() {
            for &at in &unknown {
                remote::log_in_once(&targets[at].ssh).await;
            }
            let retries = join_all(unknown.iter().map(|at| start(&targets[*at]))).await;
            for (at, result) in unknown.into_iter().zip(retries) {
                results[at] = result;
            }
        }
        results
    }

    /// Has one host's agent run, and adds the host to the list.
    async fn start(
        &self,
        context: &Context,
        programs: &Programs,
        target: &Target,
        progress: &Progress,
    ) -> Result<Running> {
        let line = progress.line(&target.node);
        line.detail("logging in");
        // The host keeps only the key that it makes from this token, so the token needs no expiry.
        let token = context
            .authority()?
            .invite(Role::Node, None, &[])
            .to_token();
        let action = HostAction::Start {
            node: target.node.clone(),
            token,
            settings: self.set.clone(),
        };
        let HostReply::Started(started) =
            remote::ask(target, programs, action, Some(&line)).await?
        else {
            bail!("it gave an answer to another request");
        };
        line.stage("its agent runs");

        let port = started.local_address.rsplit(':').next().unwrap_or_default();
        let name = remote::login(&target.ssh).await?.host;
        let by_name = if name.contains(':') {
            format!("[{name}]:{port}")
        } else {
            format!("{name}:{port}")
        };
        let mut addresses: Vec<_> = started
            .addresses
            .iter()
            .take(3)
            .filter(|it| **it != by_name)
            .cloned()
            .collect();
        addresses.splice(..0, parse_address(&by_name));
        let mut host = Host {
            node: started.node.clone(),
            ssh: target.ssh.clone(),
            folder: target.folder.clone(),
            local_address: started.local_address.clone(),
            addresses,
            is_direct: false,
            gateways: Vec::new(),
        };
        HostList::put(context, &host)?;
        let direct_address = dial_directly(context, &host).await;
        host.is_direct = direct_address.is_some();
        HostList::put(context, &host)?;
        Ok(Running {
            host,
            started,
            direct_address,
        })
    }
}

/// The first of the host's addresses at which this machine reaches its agent.
async fn dial_directly(context: &Context, host: &Host) -> Option<String> {
    for address in host.addresses.iter().take(2) {
        let dialled =
            tokio::time::timeout(DIAL_TIMEOUT, dial_as_console(&context.credential, address)).await;
        if dialled.is_ok_and(|result| result.is_ok_and(|(_, peer)| peer.identity.name == host.node))
        {
            return Some(address.clone());
        }
    }
    None
}

/// Has the agents meet, and gives the context the addresses that work. Returns who stays outside.
async fn connect(
    context: &mut Context,
    programs: &Programs,
    running: &[Running],
) -> Result<BTreeMap<NodeName, Failure>> {
    let hosts = HostList::load(context)?.hosts;
    let newcomers: Vec<_> = running.iter().map(|it| it.host.node.clone()).collect();
    let mut meeting = Meeting::new(context, programs, &hosts);
    let failures = meeting.hold(&newcomers).await;

    let admitted = running
        .iter()
        .filter(|it| !failures.contains_key(&it.host.node));
    let direct = admitted.filter_map(|it| it.direct_address.as_ref());
    let mut addresses = Vec::new();
    for address in direct
        .chain(&context.addresses)
        .chain(meeting.working_addresses())
    {
        if !addresses.contains(address) && addresses.len() < MAX_ADDRESSES {
            addresses.push(address.clone());
        }
    }
    context.addresses = addresses;
    context.save()?;
    Ok(failures)
}

/// Fails unless each of those nodes reaches every node that is up, and is reached by it. Returns
/// how many are up.
async fn check(context: &Context, running: &[Running]) -> Result<usize, Failure> {
    if running.is_empty() {
        return Ok(0);
    }
    let context =
        Context::load(&context.path).map_err(|error| Failure::from_chain(error.as_ref()))?;
    let mut session = Session::begin(Connection::open(
        Access::Context(context.into()),
        Subscription::StateOnly,
    ))
    .await?;
    let nodes: Vec<_> = running.iter().map(|it| &it.host.node).collect();
    let began = Instant::now();
    loop {
        let is_up = |node: &&&NodeName| session.cluster_state.up().any(|up| up.name == ***node);
        let problem = match Vec::from_iter(nodes.iter().filter(|node| !is_up(node)))[..] {
            [] => doctor::broken_route(&session, &nodes).await,
            ref absent => Some(format!(
                "{} does not see {}",
                session.cluster_state.via,
                list(absent)
            )),
        };
        let Some(problem) = problem else {
            return Ok(session.cluster_state.up().count());
        };
        if began.elapsed() > CHECK_TIMEOUT {
            let hint = "`zwerm doctor` tests every way; hosts of different releases refuse each other, and `zwerm up` alone upgrades all";
            return Err(FailureKind::Unreachable.because(problem).hint(hint));
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
        session.refresh().await?;
    }
}

/// `nodes_up` is `None` if anything has failed. Standard output is then kept for the error, under
/// `--json`.
fn report(global: &GlobalOptions, context: &Context, running: &[Running], nodes_up: Option<usize>) {
    let cluster = &context.credential.identity().cluster;
    if global.json && nodes_up.is_some() {
        let document = |Running {
                            host,
                            started,
                            direct_address,
                        }: &Running| {
            json!({
                "node": host.node, "host": host.ssh.destination, "change": started.change,
                "autostart": started.autostart, "state_dir": started.state_dir, "address": direct_address,
            })
        };
        let hosts: Value = running.iter().map(document).collect();
        return output::print_json(
            json!({ "cluster": cluster, "context": context.path, "hosts": hosts }),
        );
    }
    if running.is_empty() {
        return;
    }
    let nodes = list(running.iter().map(|it| &it.host.node));
    if global.json {
        return output::note(format!("up: {nodes}"));
    }
    output::table(
        ["NODE", "AGENT", "REACHED BY", "AFTER A REBOOT"],
        running.iter().map(row),
    );
    if let Some(nodes) = nodes_up {
        let nodes = count(nodes, "node");
        output::line(format!(
            "cluster {cluster}: {nodes} up, and all reach each other"
        ));
        output::note("Next: `zwerm launch --name NAME -- python train.py`");
    }
}

fn row(running: &Running) -> [String; 4] {
    let change = match running.started.change {
        Change::Started => "started",
        Change::Restarted => "restarted",
        Change::Unchanged => "was running",
    };
    let autostart = match running.started.autostart {
        Autostart::Systemd => "systemd starts it",
        Autostart::Cron => "cron starts it",
        Autostart::None => "run `zwerm up` again",
    };
    let way = running.direct_address.as_deref().unwrap_or("ssh");
    [running.host.node.as_str(), change, way, autostart].map(str::to_owned)
}
