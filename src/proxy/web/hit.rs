//! A request's first step in the `http` profile: answered from memory at once, or made ready to wait.

use std::sync::Arc;

use http::Method;
use http::header::{self, HeaderMap};

use super::respond::{self, Served};
use super::{KEY_PREFIX, Pending, Repeat, select, variants};
use crate::config::Rule;
use crate::http::conditional;
use crate::http::credentials::{self, Credentials};
use crate::http::policy::{self, Standing};
use crate::marketdata::endpoint::Endpoint;
use crate::observe::usage::Outcome;
use crate::proxy::directives::Directives;
use crate::proxy::repeat::ByProfile;
use crate::proxy::visit::Visit;
use crate::proxy::{self, Ask, Begun, Proxy};
use crate::wire;

pub fn begin(proxy: &Arc<Proxy>, ask: Ask<'_>, credentials: &Credentials<'_>) -> Begun {
    let (settings, now, directives) =
        (proxy.settings(), proxy.clock.now(), Directives::of(ask.headers));
    let join = |parts: [&str; 3]| {
        [parts[0], parts[1], if parts[2].is_empty() { "" } else { "?" }, parts[2]].concat()
    };
    let key = join([KEY_PREFIX, ask.path, &credentials.query]);
    let is_signed = credentials.token.as_ref().is_some_and(|token| {
        ask.caller.account.token.as_ref().is_some_and(|own| own.matches(token))
    });
    let is_masked = !is_signed || Arc::ptr_eq(&ask.caller.account, &settings.lent);
    // What was stored unmasked stays apart, should a reload make its token the one that is lent.
    let owner =
        [&*ask.caller.account.id, if is_masked { "" } else { "+" }, &credentials.others].concat();
    let rule = Rule::for_path(&settings.rules, ask.path);
    let cost = rule.map_or(1, |rule| rule.cost);
    let door = || respond::Entrance::of(&ask, is_signed, credentials);

    let is_read = is_read(ask.method, ask.headers);
    let (among, demands) =
        (is_read.then(|| variants(proxy, &key)), directives.demands(&ask.caller.consumer));
    let variant = among.as_ref().and_then(|among| select(among, &owner, ask.headers));
    let standing = variant.as_ref().map(|variant| variant.policy.standing(now, &demands));
    let hit = variant.as_ref().filter(|_| standing != Some(Standing::Revalidate)).map(|variant| {
        let outcome = if standing == Some(Standing::Fresh) { Outcome::Hit } else { Outcome::Stale };
        let request = respond::Request {
            caller: &ask.caller,
            method: ask.method,
            headers: ask.headers,
            target: &key[KEY_PREFIX.len()..],
            door: &door,
        };
        respond::stored(
            proxy,
            &request,
            variant,
            Served { outcome, cost: 0, price: cost, from_upstream: None },
        )
    });
    if standing != Some(Standing::ServeAndRevalidate)
        && let Some(response) = hit
    {
        let is_plain = standing == Some(Standing::Fresh)
            && matches!(response.status().as_u16(), 200 | 203)
            && !conditional::LOCAL.iter().any(|name| ask.headers.contains_key(name))
            && settings.is_current(&ask.caller);
        let Some((among, variant)) = among.zip(variant).filter(|_| is_plain) else {
            return Begun::Answered(response);
        };
        let request = ByProfile::Web(Repeat {
            among: Arc::downgrade(&among),
            variant: Arc::downgrade(&variant),
            demands,
            account: Arc::downgrade(&ask.caller.account),
            consumer: ask.caller.consumer.clone(),
            is_lent: ask.caller.is_lent,
            price: cost,
            door: respond::has_links(&variant.stored.headers).then(|| Box::new(door())),
            key,
        });
        return Begun::Hit(
            response,
            proxy::Repeat { settings: Arc::downgrade(&settings), request },
        );
    }

    let mut headers = ask.headers.clone();
    wire::drop_hop_by_hop(&mut headers);
    [header::HOST, header::EXPECT].iter().for_each(|name| drop(headers.remove(name)));
    let query = if is_signed {
        ask.query.to_owned()
    } else {
        let (key, upstream) = (credentials.token.as_deref(), &proxy.config.upstream);
        credentials::strip(&mut headers, key, upstream);
        credentials::strip_query(ask.query, key, upstream)
    };
    let context = policy::Context {
        has_credential: ask.caller.account.token.is_some() || !credentials.others.is_empty(),
        rule_max_age: rule.and_then(|rule| rule.max_age),
        longest_heuristic: settings.lifetimes.heuristic,
        stale_if_error: rule
            .and_then(|rule| rule.stale_if_error)
            .unwrap_or(settings.lifetimes.stale_if_error),
        is_stale_by_rule: rule.is_some_and(|rule| rule.stale_if_error.is_some()),
    };
    let (door, target) = (door(), join(["", ask.path, &query]));
    let visit = Visit::new(
        proxy,
        &ask.caller,
        ask.caller.account.clone(),
        Endpoint::Other,
        directives,
        headers,
    );
    let mut pending = Pending {
        visit,
        method: ask.method.clone(),
        target,
        key,
        owner,
        is_read,
        is_signed,
        is_masked,
        has_other_secrets: !credentials.others.is_empty(),
        context,
        cost,
        door,
    };
    let Some(response) = hit else { return Begun::Pending(Box::new(proxy::Pending::Web(pending))) };
    pending.method = Method::GET;
    pending.revalidate(proxy);
    Begun::Answered(response)
}

fn is_read(method: &Method, headers: &HeaderMap) -> bool {
    let has_body = headers.contains_key(header::TRANSFER_ENCODING)
        || headers.get(header::CONTENT_LENGTH).is_some_and(|length| length != "0");
    matches!(*method, Method::GET | Method::HEAD)
        && !has_body
        && !conditional::REMOTE.iter().any(|name| headers.contains_key(name))
}
