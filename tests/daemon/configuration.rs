//! The cascade, and what `rationd check` says of mistakes.

use std::fs;

use tempfile::TempDir;

use crate::rig::*;

const SECRET: &str = "very-secret-token-WXYZ";

async fn check(
    toml: impl AsRef<[u8]>,
    dotenv: impl AsRef<[u8]>,
    environment: &[(&str, &str)],
    flags: &[&str],
) -> (bool, String) {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("rationd.toml"), toml).unwrap();
    fs::write(dir.path().join(".env"), dotenv).unwrap();
    let mut command = rationd(dir.path());
    command
        .args(["check", "--config", "rationd.toml"])
        .args(flags)
        .envs(environment.iter().copied());
    let (passed, output) = run(command).await;
    assert!(!output.contains(SECRET), "{output}");
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 2, "check wrote a file");
    (passed, output)
}

#[tokio::test]
async fn each_source_overrides_the_one_below() {
    let (toml, dotenv) = ("[server]\nlisten = '127.0.0.1:1'", "RATIOND_SERVER__LISTEN=127.0.0.1:2");
    let (environment, flags) = ([("RATIOND_SERVER__LISTEN", "localhost:3")], ["--listen", "4"]);
    for (port, (_, output)) in [
        (7284, check("", "", &[], &[]).await),
        (1, check(toml, "", &[], &[]).await),
        (2, check(toml, dotenv, &[], &[]).await),
        (3, check(toml, dotenv, &environment, &[]).await),
        (4, check(toml, dotenv, &environment, &flags).await),
    ] {
        assert!(output.contains(&format!("127.0.0.1:{port}\n")), "{output}");
    }
    let (_, output) = check(
        "upstream.token = 'from-the-file-AAAA'",
        "RATIOND_UPSTREAM__TOKEN=from-dotenv-BBBB",
        &[("MARKETDATA_TOKEN", SECRET)],
        &[],
    )
    .await;
    assert!(output.contains("****WXYZ"), "{output}");
}

#[tokio::test]
async fn the_shipped_file_loads_and_its_commented_values_are_the_defaults() {
    let shipped = include_str!("../../config/rationd.toml");
    let load = |text: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        format!(
            "{:#?}",
            rationd::config::Config::load(&rationd::config::Sources {
                file: Some(file.path().into()),
                ..Default::default()
            })
            .unwrap()
        )
    };
    // `#key` is a default, and `##key` an example.
    let uncommented = |mark: &str| {
        let is_setting =
            |rest: &&str| rest.starts_with(|c: char| c.is_ascii_lowercase() || c == '[');
        shipped
            .lines()
            .map(|line| line.strip_prefix(mark).filter(is_setting).unwrap_or(line))
            .collect::<Vec<_>>()
            .join("\n")
    };
    assert_eq!(load(shipped), load(""));
    assert_eq!(load(&uncommented("#")), load(""));
    assert!(load(&uncommented("##")).contains("\"dashboard\": Consumer"));
}

#[tokio::test]
async fn files_as_people_save_them_read_like_clean_ones() {
    let clean = check(
        "[cache]\nmax_age = '5s'\nmemory = '1GiB'",
        format!("MARKETDATA_TOKEN={SECRET}"),
        &[],
        &[],
    )
    .await
    .1;
    let relevant = |output: &str| {
        output.lines().filter(|line| !line.contains("disk")).collect::<Vec<_>>().join("\n")
    };
    let toml =
        "\u{feff}# notes\r\n[Cache]\r\n  MAX_AGE = \" 5 Seconds \"  # fresh\r\nmemory='1 gib'\r\n";
    let dotenv = format!(
        "\u{feff}# it's shared\r\nAPP_NAME=My App\r\nMARKETDATA_BASE_URL=http://localhost:7284\r\n\r\n export marketdata_token = \"{SECRET}\" # mine\r\nRATIOND_CACHE__DISK=\r\n"
    );
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let kubernetes = [
        ("RATIOND_PORT", "tcp://10.0.0.1:7284"),
        ("RATIOND_SERVICE_HOST", "10.0.0.1"),
        ("MARKETDATA_TOKEN", ""),
    ];
    assert_eq!(relevant(&check(toml, &dotenv, &kubernetes, &[]).await.1), relevant(&clean));
    assert_eq!(relevant(&check(utf16(toml), utf16(&dotenv), &[], &[]).await.1), relevant(&clean));
}

#[tokio::test]
async fn all_mistakes_come_in_one_run_and_echo_no_value() {
    let toml = format!(
        "max_age = '1s'\n[upstream]\nurl = 'https://x.example/?token={SECRET}'\nmax_concurrent = 0\n[cache]\nmemroy = '1GiB'\ndisk = 2\n[consumers.'<b>']\nbudget = '120%'"
    );
    let dotenv = format!("RATIOND_CONSUMERS__BOT__KEY={SECRET} and more");
    let (passed, output) = check(
        toml,
        dotenv,
        &[("MARKETDATA_TOKEN", &format!("{SECRET}é")), ("RATIOND_RETRY__BACKOFF", "5")],
        &[],
    )
    .await;
    assert!(!passed);
    for expected in [
        "10 mistakes",
        "did you mean cache.max_age?",
        "did you mean cache.memory?",
        "upstream.url (rationd.toml): must not have a query",
        "upstream.max_concurrent (rationd.toml): must be a whole number from 1",
        "cache.disk (rationd.toml): must be a size",
        "consumers.<b>: a name is",
        "RATIOND_CONSUMERS__BOT__KEY (.env)",
        "(MARKETDATA_TOKEN in the environment): must be printable ASCII",
        "(RATIOND_RETRY__BACKOFF in the environment): must be a time",
    ] {
        assert!(output.contains(expected), "{expected}: {output}");
    }
    let (passed, output) = check(format!("[upstream]\ntoken = {SECRET}"), "", &[], &[]).await;
    assert!(!passed && output.contains("line 2"), "{output}");
}

#[tokio::test]
async fn urls_are_normalised_and_a_strange_log_level_only_warns() {
    let (passed, output) = check(
        "",
        "MARKETDATA_LOGGING_LEVEL=loud",
        &[],
        &["--upstream", " HTTPS://API.Example:443/v1// "],
    )
    .await;
    assert!(
        passed && output.contains("https://api.example,") && output.contains("using INFO"),
        "{output}"
    );
    for url in ["api.example", "ftp://api.example", "https://user:password@api.example"] {
        assert!(!check("", "", &[], &["--upstream", url]).await.0, "{url}");
    }
}

#[tokio::test]
async fn a_secret_can_come_from_a_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("{SECRET}\n")).unwrap();
    let (_, output) =
        check("", "", &[("RATIOND_UPSTREAM__TOKEN_FILE", file.path().to_str().unwrap())], &[])
            .await;
    assert!(output.contains("****WXYZ"), "{output}");
}

#[tokio::test]
async fn what_would_be_misread_is_not_passed_over() {
    let (passed, output) = check(
        "[consumers.bot.limits]\nbudget = 5",
        format!("MARKETDATA_TOKEN={SECRET}$tail"),
        &[],
        &[],
    )
    .await;
    assert!(!passed && output.contains("single quotes") && output.contains("no dot"), "{output}");
    let (passed, output) =
        check("", "MARKETDATA_TOKEN='0123456789$tail'\nRATIOND_CACHE_MAX_AGE=5s", &[], &[]).await;
    assert!(
        passed && output.contains("****tail") && output.contains("two underscores"),
        "{output}"
    );
}

#[tokio::test]
async fn each_unreadable_ca_file_is_named() {
    let toml = "fallback.providers = ['yahoo']\nfallback.yahoo.ca_file = 'no'\ncluster.url = 'rediss://localhost:1'\ncluster.ca_file = 'no'\nupstream.ca_file = 'no'";
    let (passed, output) = check(toml, "", &[], &[]).await;
    let named =
        ["fallback.yahoo.ca_file", "upstream.ca_file", "cluster cannot be set up: its ca_file"];
    assert!(!passed && named.iter().all(|words| output.contains(words)), "{output}");
}
