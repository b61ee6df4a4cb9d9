//! `zwerm cluster`: making a cluster, inviting to it, and joining it as a person. `list` and
//! `revoke` are in `keys`.

mod keys;

use anyhow::{Result, bail};
use clap::{Args, Subcommand, ValueEnum};
use serde_json::json;
use zwerm_core::cluster::{Duration, NodeName, Role};
use zwerm_net::Invitation;
use zwerm_proto::units::{parse_address, parse_duration};
use zwerm_proto::{Failure, FailureKind};

use crate::client::invitations::{self, IssuedInvitation};
use crate::client::{Context, dial_any};
use crate::options::GlobalOptions;
use crate::output;

/// The most addresses in a token. They are sent in every handshake, whose size is limited.
pub const MAX_ADDRESSES: usize = 16;

/// Make a cluster, invite nodes and people to it, and revoke them
#[derive(Subcommand)]
pub enum Command {
    Init(Init),
    Invite(Invite),
    Join(Join),
    List(keys::List),
    Revoke(keys::Revoke),
}

impl Command {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        match self {
            Self::Init(command) => command.run(global),
            Self::Invite(command) => command.run(global),
            Self::Join(command) => command.run(global).await,
            Self::List(command) => command.run(global).await,
            Self::Revoke(command) => command.run(global).await,
        }
    }
}

/// Make a new authority and an operator's context; needs no running agent
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm cluster init lab --address gpu1:7411 gpu2:7411")]
pub struct Init {
    #[arg(value_parser = parse_cluster_name)]
    name: String,
    /// Where one or more of the agents will be
    #[arg(long, value_name = "HOST:PORT", required = true, num_args = 1.., value_delimiter = ',', value_parser = parse_address)]
    address: Vec<String>,
}

impl Init {
    /// Makes the cluster's authority key, and writes its first context.
    fn run(self, global: &GlobalOptions) -> Result<()> {
        global.check_writable()?;
        check_addresses(&self.address)?;
        let context = Context::for_new_cluster(&global.context_path()?, &self.name, self.address);
        save_and_print(global, &context)?;
        if !global.json {
            output::note(
                "Next: `zwerm cluster invite --role node`, then `ZWERM_JOIN=TOKEN zwermd` on \
                 each node.",
            );
        }
        Ok(())
    }
}

pub fn parse_cluster_name(text: &str) -> Result<String, String> {
    let is_valid = (1..=64).contains(&text.len()) && zwerm_core::cluster::sanitize(text) == text;
    is_valid
        .then(|| text.to_owned())
        .ok_or_else(|| "use 1 to 64 bytes of printable text".to_owned())
}

/// Print a token that admits any number of nodes or people; needs no running agent
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm cluster invite --role node --expires 1d")]
pub struct Invite {
    #[arg(long, value_enum)]
    role: RoleArgument,
    /// Let an operator launch tasks, and so run any command on the nodes that allow tasks
    #[arg(long)]
    can_launch: bool,
    /// How long it can be used to join; whoever has joined stays
    #[arg(long, value_name = "T", default_value = "7d", value_parser = parse_duration)]
    expires: Duration,
    /// Where its holders should dial [default: the addresses given to init]
    #[arg(long, value_name = "HOST:PORT", num_args = 1.., value_delimiter = ',', value_parser = parse_address)]
    address: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum RoleArgument {
    Node,
    Operator,
    Viewer,
}

impl From<RoleArgument> for Role {
    fn from(role: RoleArgument) -> Self {
        match role {
            RoleArgument::Node => Self::Node,
            RoleArgument::Operator => Self::Operator,
            RoleArgument::Viewer => Self::Viewer,
        }
    }
}

impl Invite {
    /// Signs an invitation, logs it, and prints its token.
    fn run(self, global: &GlobalOptions) -> Result<()> {
        global.check_writable()?;
        let context = Context::load(&global.context_path()?)?;
        let authority = context.authority()?;
        let addresses = match self.address.is_empty() {
            true => &context.addresses,
            false => &self.address,
        };
        check_addresses(addresses)?;
        let invitation = match (self.role, self.can_launch) {
            (role, false) => authority.invite(role.into(), Some(self.expires), addresses),
            (RoleArgument::Operator, true) => {
                authority.invite_launcher(Some(self.expires), addresses)
            }
            (_, true) => bail!(Failure::usage("--can-launch goes with --role operator")),
        };
        // A token that is not logged could not be listed or revoked, so it is logged first.
        self.log(&context, &invitation)?;
        let token = invitation.to_token();
        if global.json {
            output::print_json(json!({
                "token": token,
                "key": invitation.key(),
                "role": Role::from(self.role),
                "can_launch": self.can_launch,
                "expires_in": self.expires,
            }));
        } else {
            output::verbatim(&token);
        }
        Ok(())
    }

    fn log(&self, context: &Context, invitation: &Invitation) -> Result<(), Failure> {
        let now = jiff::Timestamp::now().as_millisecond();
        let issued = IssuedInvitation {
            authority: context.credential.identity().authority.clone(),
            key: invitation.key(),
            role: self.role.into(),
            expires_unix_ms: now.saturating_add((1e3 * self.expires.as_secs_f64()) as i64),
        };
        invitations::add(context, &issued).map_err(|error| {
            let path = context.path.display();
            FailureKind::Failed
                .because(format!("cannot note the invitation beside {path}: {error}"))
        })
    }
}

/// Write a context for a second person
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm cluster join \"$TOKEN\" --name ada")]
pub struct Join {
    token: String,
    /// The name shown beside your commands [default: your user name]
    #[arg(long, value_name = "N")]
    name: Option<NodeName>,
}

impl Join {
    /// Makes a key from the token, presents it to an agent, and writes the context.
    async fn run(self, global: &GlobalOptions) -> Result<()> {
        global.check_writable()?;
        let invitation = Invitation::from_token(&self.token).map_err(Failure::from)?;
        let credential = invitation.accept(&self.name.unwrap_or_else(Context::user_name));
        let identity = credential.identity();
        identity.check_expiry().map_err(Failure::from)?;
        let context = Context {
            path: global.context_path()?,
            addresses: identity.addresses.clone(),
            credential,
            authority: None,
            tunnel: global.connect.clone(),
        };
        // Connecting now puts the new key in the roster, where it stays after the token expires.
        match dial_any(&context).await {
            Ok(_) => {}
            Err(failure) if failure.kind == FailureKind::Denied => return Err(failure.into()),
            Err(failure) => output::note(format!(
                "warning: {failure}; use this context before the token expires"
            )),
        }
        save_and_print(global, &context)
    }
}

/// Fails if an address cannot be dialled, or if there are too many for a token.
fn check_addresses(addresses: &[String]) -> Result<(), Failure> {
    let is_wildcard = |address: &&String| {
        address.starts_with("0.0.0.0:") || address.starts_with("[::]:") || address.ends_with(":0")
    };
    if let Some(address) = addresses.iter().find(is_wildcard) {
        let text = format!("{address} can be listened on, but not dialled");
        let hint =
            "give the host name or address, and the port, by which others reach that machine";
        return Err(Failure::usage(text).hint(hint));
    }
    if addresses.is_empty() {
        let hint = "give --address, such as the near end of `ssh -L`";
        return Err(
            Failure::usage("no agent of this cluster is known to accept connections").hint(hint),
        );
    }
    if addresses.len() > MAX_ADDRESSES {
        let text = format!("a token holds at most {MAX_ADDRESSES} addresses");
        return Err(Failure::usage(text).hint("one is enough: agents learn the others from it"));
    }
    Ok(())
}

/// Writes a new context file. It asks before it replaces one.
fn save_and_print(global: &GlobalOptions, context: &Context) -> Result<()> {
    let path = context.path.display().to_string();
    if context.path.metadata().is_ok_and(|file| file.len() > 0) {
        let hint = "give --context FILE to write another, or --yes to replace it";
        global
            .confirm(&format!("replace {path}, and lose the keys in it"))
            .map_err(|failure| failure.hint(hint))?;
    }
    context.save()?;
    let identity = context.credential.identity();
    if global.json {
        output::print_json(json!({
            "cluster": identity.cluster,
            "name": identity.name,
            "role": identity.role,
            "context": path,
        }));
    } else {
        output::line(format!(
            "wrote {path}: you are {}, with the role {} in cluster \"{}\"",
            identity.name, identity.role, identity.cluster
        ));
    }
    Ok(())
}
