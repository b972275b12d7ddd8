//! Files, variables and flags as people write them.

use std::time::Duration;

use secrecy::ExposeSecret;

use super::*;
use crate::config::origins::Origins;
use crate::config::sections::CacheTable;

#[test]
fn flags_beat_variables_beat_the_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{UPSTREAM}cache.memory = '10MiB'\nserver.drain = '1s'")).unwrap();
    let mut sources = sources(file.path(), &[("NEARSIDE_CACHE__MEMORY", "20MiB")]);
    assert_eq!(sources.load().unwrap().0.cache.memory, 20 << 20);
    sources.flags.push(Flag::new("--memory", "cache.memory", "30MiB"));
    let (config, _) = sources.load().unwrap();
    assert_eq!(
        (config.cache.memory, config.server.drain),
        (30 << 20, Duration::from_secs(1))
    );
}

#[test]
fn the_disk_tier_takes_one_directory_or_a_list() {
    let paths = |file, variable: Option<&str>| {
        let variables = Vec::from_iter(variable.map(|value| ("NEARSIDE_CACHE__DISK_PATH", value)));
        let disk = load(file, &variables).cache.disk;
        disk.map(|disk| format!("{:?}", disk.paths))
    };
    let list = "cache.disk_path = ['/a', '/b']";
    assert_eq!(paths(list, None).unwrap(), r#"["/a", "/b"]"#);
    assert_eq!(paths("cache.disk_path = '/a,b'", None).unwrap(), r#"["/a,b"]"#);
    assert_eq!(paths(list, Some("[c], d")).unwrap(), r#"["[c], d"]"#);
    assert_eq!(paths(list, Some(r#"["/c"]"#)).unwrap(), r#"["/c"]"#);
    assert_eq!(paths(list, Some("[]")), None);
}

#[test]
fn only_variables_with_two_underscores_are_settings() {
    let injected = [
        "NEARSIDE_PORT",
        "NEARSIDE_PORT_9800_TCP",
        "NEARSIDE_CACHE_SERVICE_HOST",
        "AWS_ENDPOINT_URL",
    ];
    let (config, warnings) = try_load(UPSTREAM, &injected.map(|name| (name, "http://127.0.0.1:9800"))).unwrap();
    assert!(warnings.is_empty() && config.upstreams[0].endpoint.is_none());
    assert!(try_load(UPSTREAM, &[("NEARSIDE_CACHE_MEMORY", "1GiB")]).unwrap().1[0].contains("two underscores"));
    let typo = try_load(UPSTREAM, &[("NEARSIDE_CACHE__MEMROY", "1GiB")])
        .unwrap_err()
        .to_string();
    assert!(
        typo.contains("NEARSIDE_CACHE__MEMROY") && typo.contains("memory"),
        "{typo}"
    );
}

#[test]
fn variables_reach_named_tables_lists_and_booleans() {
    let config = load(
        "upstreams.EU-West = { url = 'az://box', options.Account_Name = 'acme' }
         auth.keys.My-Job = { access_key_id = 12345, paths = ['other'] }",
        &[
            ("NEARSIDE_AUTH__KEYS__MY_JOB__SECRET_ACCESS_KEY", "007e10\n"),
            ("NEARSIDE_AUTH__KEYS__MY_JOB__PATHS", "lake, s3://logs/2025"),
            ("NEARSIDE_UPSTREAMS__DEFAULT__REPLICAS", r#"["EU_WEST"]"#),
            ("NEARSIDE_UPSTREAMS__EU_WEST__OPTIONS__ALLOW_HTTP", "true"),
            ("NEARSIDE_PREFETCH__ENABLED", "False"),
        ],
    );
    let key = &config.auth.keys[0];
    assert_eq!(
        (&*key.name, &*key.access_key_id, key.secret_access_key.expose_secret()),
        ("My-Job", "12345", "007e10")
    );
    assert_eq!(
        (key.access, key.paths.clone().unwrap()),
        (Access::Read, vec!["lake/".into(), "logs/2025".into()])
    );
    let upstream = |name| config.upstreams.iter().find(|upstream| upstream.name == name).unwrap();
    assert_eq!(upstream("default").replicas, ["EU-West"]);
    assert_eq!(
        upstream("EU-West").options.keys().collect::<Vec<_>>(),
        ["account_name", "allow_http"]
    );
    assert!(!config.prefetch.enabled);
}

#[test]
fn secrets_survive_as_written() {
    assert_eq!(
        load("auth.admin_token = 1_0.50e3", &[])
            .auth
            .admin_token
            .unwrap()
            .expose_secret(),
        "1_0.50e3"
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}from a file\r\n").unwrap();
    let config = load(
        &format!(
            "auth.keys.a = {{ access_key_id = 'a', secret_file = {:?} }}",
            file.path()
        ),
        &[],
    );
    assert_eq!(config.auth.keys[0].secret_access_key.expose_secret(), "from a file");
}

#[test]
fn a_refusal_names_the_variable_that_overrode_the_file() {
    let file = format!("{UPSTREAM}cache.memory = '1GiB'");
    let error = try_load(file, &[("NEARSIDE_CACHE__MEMORY", "lots")]).unwrap_err();
    assert!(error.to_string().starts_with("cache.memory (NEARSIDE_CACHE__MEMORY): "));
    let file = format!("{UPSTREAM}rules.a-b.match = 'a/**'\nrules.A_B.match = 'b/**'");
    let error = try_load(file, &[("NEARSIDE_RULES__A_B__CACHE", "no")]).unwrap_err();
    assert!(error.to_string().contains("could mean"));
}

#[test]
fn an_empty_session_token_is_no_token() {
    let file = "upstreams.default.access_key_id = 'a'\nupstreams.default.secret_access_key = 'b'";
    let empty = [("NEARSIDE_UPSTREAMS__DEFAULT__SESSION_TOKEN", "")];
    let credentials = |file| load(file, &empty).upstreams.remove(0).credentials;
    assert!(matches!(
        credentials(file),
        Credentials::Static {
            session_token: None,
            ..
        }
    ));
    assert!(matches!(credentials(""), Credentials::Chain));
}

#[test]
fn a_trace_is_a_file_or_an_object() {
    let trace = |text| load("", &[("NEARSIDE_PREFETCH__TRACE", text)]).prefetch.trace.unwrap();
    assert_eq!(trace("jobs/etl"), Trace::File("jobs/etl".into()));
    let object = Trace::Object {
        bucket: "jobs".into(),
        key: "a b/etl".into(),
    };
    assert_eq!(trace("s3://jobs/a b/etl"), object);
}

#[test]
fn sizes_and_durations_as_people_write_them() {
    let sizes = [
        ("512MiB", 512 << 20),
        ("512 mb", 512_000_000),
        ("2Gi", 2 << 30),
        ("1.5GiB", 3 << 29),
        ("2_097_152", 2 << 20),
    ];
    for (text, bytes) in sizes {
        assert_eq!(values::size(text), Ok(bytes));
    }
    for (text, milliseconds) in [("500ms", 500), ("0", 0), ("1h 30m", 5_400_000), ("1.5s", 1500)] {
        assert_eq!(values::duration(text), Ok(Duration::from_millis(milliseconds)));
    }
    assert_eq!(
        ["Forever", "5000years"].map(values::duration),
        [Ok(FOREVER), Ok(FOREVER)]
    );
    assert!(
        ["", "512", "-1GiB", "1,5GiB", "99999999999EiB"]
            .iter()
            .all(|text| values::size(text).is_err())
    );
    assert!(
        ["", "10", "-1s", "10M", "99999999999999999999h"]
            .iter()
            .all(|text| values::duration(text).is_err())
    );
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let text = format!("\u{feff}{UPSTREAM}# caf\u{e9}\r\n[cache]\r\nmemory = '5MiB'\r\n");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    for saved in [
        text.clone().into_bytes(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        assert_eq!(try_load(saved, &[]).unwrap().0.cache.memory, 5 << 20);
    }
    assert!(try_load(b"# caf\xe9", &[]).unwrap_err().to_string().contains("UTF-8"));
}

#[test]
fn a_section_may_be_opened_again_but_a_key_is_set_once() {
    let text =
        format!("{UPSTREAM}[cache] # caf\u{e9}\nmemory = '5MiB'\n[log]\n  [cache]\ndisk_is_encrypted = true\n[log]\n");
    let (config, _) = try_load(&*text, &[]).unwrap();
    assert_eq!((config.cache.memory, config.cache.disk_is_encrypted), (5 << 20, true));

    let last_line = format!("line {}", text.lines().count() + 2);
    for (added, complaint) in [("memory = '6MiB'", "is set again"), ("memory_ = 1", "no such setting")] {
        let message = format!("{:#}", try_load(format!("{text}[cache]\n{added}\n"), &[]).unwrap_err());
        assert!(message.contains(complaint) && message.contains(&last_line), "{message}");
    }
}

#[test]
fn a_price_is_a_plain_number() {
    assert_eq!(
        [" 0.09", "0", "4e-4"].map(values::price),
        [Ok(0.09), Ok(0.0), Ok(0.0004)]
    );
    assert!(
        ["0,09", "$1", "-1", "nan", "inf"]
            .iter()
            .all(|text| values::price(text).is_err())
    );
}

#[test]
fn memory_defaults_to_half_of_a_small_cgroup() {
    let memory = |limit| {
        let cache = CacheTable::default().check(limit, &Origins::default(), &mut Vec::new());
        cache.unwrap().memory
    };
    assert_eq!(
        [None, Some(512 << 20), Some(64 << 30)].map(memory),
        [1 << 30, 256 << 20, 1 << 30]
    );
}

#[test]
fn upstream_urls() {
    for (url, store, bucket, prefix) in [
        ("s3://", Store::S3, None, ""),
        ("s3://lake/", Store::S3, Some("lake"), ""),
        ("S3://lake/a b/c", Store::S3, Some("lake"), "a b/c/"),
        ("gs://lake/a/", Store::Gcs, Some("lake"), "a/"),
        ("az://box", Store::Azure, Some("box"), ""),
        ("file:///my%20data", Store::File("/my data".into()), None, ""),
        ("memory://", Store::Memory, None, ""),
    ] {
        let upstream = load("", &[("NEARSIDE_UPSTREAMS__DEFAULT__URL", url)])
            .upstreams
            .remove(0);
        assert_eq!(
            (upstream.store, upstream.real_bucket.as_deref(), &*upstream.prefix),
            (store, bucket, prefix)
        );
        assert_eq!(upstream.bucket.as_deref(), bucket);
    }
}

#[test]
fn a_replica_may_share_its_primary_s_bucket_name_and_comes_after_it() {
    let config = load(
        "upstreams.a.url = 's3://lake'\nupstreams.b = { url = 's3://lake', replicas = ['a'] }",
        &[],
    );
    assert_eq!(
        config.upstreams.iter().map(|each| &each.name).collect::<Vec<_>>(),
        ["b", "default", "a"]
    );
}

#[test]
fn a_star_stays_within_a_folder() {
    let rule = load("rules.a.match = 's3a://lake/*.csv'", &[]).rules.remove(0);
    assert!(rule.pattern.is_match("lake/a.csv") && !rule.pattern.is_match("lake/a/b.csv") && rule.cache);
}

#[test]
fn a_refusal_names_the_key_and_what_is_valid_and_no_secret() {
    for (file, key, advice) in [
        ("cahce.memory = '1GiB'", "cahce", "cache"),
        ("cache.memory = 'lots'", "line 2", "512MiB"),
        ("cache.memory = 512MiB", "cache.memory", "quotes"),
        ("cache.memory\u{a0}= '1GiB'", "line 2", "U+00A0"),
        ("cache.memory = \u{201c}1GiB\u{201d}", "line 2", "U+201C"),
        ("cache.memory = ['1GiB']", "cache.memory", "one value"),
        ("cache = '1GiB'", "cache", "[cache]"),
        ("cache.disk_path = ['/a', '/a/']", "cache.disk_path", "each drive once"),
        ("cache.disk_path = ['a', './a']", "cache.disk_path", "each drive once"),
        ("rules.a.match = 'gs://lake/**'", "rules.a.match", "without gs://"),
        ("cache.disk_path = [['/a']]", "cache.disk_path", "a list such as"),
        ("cache.disk = '1GiB'", "cache.disk", "disk_path"),
        (
            "cache.disk_for_small_objects = '1GiB'",
            "cache.disk_for_small_objects",
            "disk_path",
        ),
        (
            "cache.disk_path = '/a'\ncache.disk_for_small_objects = '11GiB'",
            "cache.disk_for_small_objects",
            "more than cache.disk",
        ),
        ("server.listen = '0.0.0.0:9800'", "server.listen", "auth.anonymous"),
        (
            "server.listen = '127.0.0.1:9801'",
            "server.admin_listen",
            "port of its own",
        ),
        ("server.tls_cert = 'a.pem'", "server.tls_cert", "tls_key"),
        ("server.domain = 'https://s3.example.com'", "server.domain", "no scheme"),
        ("log.format = 'xml'", "log.format", "text, json"),
        ("rules.match = 'a/**'", "rules.match", "[rules.NAME]"),
        ("[[rules]]\nmatch = 'a/**'", "rules", "[rules.NAME]"),
        ("rules.a.cache = false", "rules.a.match", "glob"),
        ("rules.a.match = 'a/['", "rules.a.match", "glob"),
        (
            "rules.a.match = 'a/**'\nrules.b.match = 'a/**'",
            "rules.b.match",
            "merge",
        ),
        ("upstreams.b.ulr = 's3://b'", "upstreams.b.ulr", "url"),
        (
            "upstreams.b.url = 's3://id:hunter2@b'",
            "upstreams.b.url",
            "access_key_id",
        ),
        ("upstreams.b.url = 's3://b/a/../c'", "upstreams.b.url", "segment"),
        ("upstreams.b.url = 'file://data'", "upstreams.b.url", "three slashes"),
        ("upstreams.b.url = 'memory://'", "upstreams.b", "every bucket"),
        (
            "upstreams.b.url = 's3://x'\nupstreams.c.url = 'gs://x'",
            "upstreams.c",
            "bucket =",
        ),
        (
            "upstreams.default.endpoint = 'http://id:hunter2@host'",
            "default.endpoint",
            "no password",
        ),
        (
            "upstreams.default.endpoint = 'minio:9000'",
            "default.endpoint",
            "http://",
        ),
        (
            "upstreams.default.replicas = ['default']",
            "default.replicas",
            "another",
        ),
        (
            "upstreams.default.access_key_id = 'a'",
            "default.access_key_id",
            "secret_access_key",
        ),
        (
            "upstreams.default.secret_access_key = 'hunter2'",
            "default.access_key_id",
            "missing",
        ),
        ("auth.admin_token = hunter2", "admin_token", "quotes"),
        ("auth.admin_token = 'hunter2", "admin_token", "line 2"),
        ("auth.admin_token = ''", "auth.admin_token", "empty"),
        ("auth = 'hunter2'", "auth (", "[auth]"),
        ("auth.keys = 'hunter2'", "auth.keys (", "[auth.keys.NAME]"),
        ("auth.keys = ['hunter2']", "auth.keys (", "[auth.keys.NAME]"),
        ("auth.keys.a = 'hunter2'", "auth.keys.a (", "[auth.keys.NAME]"),
        ("auth.keys.a = ['id', 'hunter2']", "auth.keys.a (", "[auth.keys.NAME]"),
        ("auth.admin_token = ['hunter2']", "auth.admin_token (", "one value"),
        ("upstreams.default.options = 'hunter2'", "default.options (", "table"),
        (
            "upstreams.default.options.key = ['hunter2']",
            "options.key (",
            "one value",
        ),
        ("upstreams.default.replicas = [['hunter2']]", "replicas (", "a list"),
        ("cache = ['1GiB']", "cache (", "[cache]"),
        ("'cache[99999999999]' = 1", "line 2", "the sections are"),
        (
            "rules.'a.b' = { match = 'a/**', max_age = 5 }",
            "rules.a.b.max_age (",
            "10s",
        ),
        ("prefetch.trace = 's3://jobs'", "prefetch.trace", "s3://BUCKET/KEY"),
        ("auth.keys.a.role_arn = 'etl'", "a.role_arn", "arn:aws:iam"),
        (
            "[auth.keys.a]\naccess_key_id = 'a'\nsecret_access_key = 'b'\npassthrough = true\nrole_arn = 'arn:aws:iam::1:role/etl'",
            "a.passthrough",
            "not both",
        ),
        ("hunter2==", "line 2", "TOML"),
        (
            "auth.keys.a = { access_key_id = 'a', secret_file = '/absent' }",
            "a.secret_file",
            "/absent",
        ),
        (
            "auth.keys.a = { access_key_id = 'a', secret_access_key = 'hunter2', access = 'all' }",
            "a.access",
            "write",
        ),
        (
            "auth.keys.a = { access_key_id = 'a', secret_access_key = 'b', paths = [''] }",
            "a.paths",
            "BUCKET/PREFIX",
        ),
        (
            "auth.keys.a = { access_key_id = 'x', secret_access_key = 'hunter2' }
             auth.keys.b = { access_key_id = 'x', secret_access_key = 'hunter2' }",
            "auth.keys.b.access_key_id",
            "auth.keys.a",
        ),
    ] {
        let message = refusal(&format!("{UPSTREAM}{file}"));
        assert!(
            message.contains(key) && message.contains(advice) && !message.contains("hunter2"),
            "{message}"
        );
    }
    assert!(refusal("").contains("--upstream"));
}

#[test]
fn a_placeholder_in_the_file_is_refused_with_the_variable_that_replaces_it() {
    let key = "[auth.keys.my-app]\naccess_key_id = 'app'\n";
    let secret = "NEARSIDE_AUTH__KEYS__MY_APP__SECRET_ACCESS_KEY";
    for (line, variable) in [
        (format!("{key}secret_access_key = '${{TOKEN:-hunter2}}'"), secret),
        ("auth.admin_token = 'hunter2${A}'".into(), "NEARSIDE_AUTH__ADMIN_TOKEN"),
        ("cache.disk_path = ['/a', '${B}/c']".into(), "NEARSIDE_CACHE__DISK_PATH"),
    ] {
        let said = refusal(&format!("{UPSTREAM}{line}"));
        assert!(said.ends_with(variable) && !said.contains("hunter2"), "{said}");
    }
    let config = load(key, &[(secret, "a${b}")]);
    assert_eq!(config.auth.keys[0].secret_access_key.expose_secret(), "a${b}");
    assert!(load("auth.admin_token = 'pa$$w{or}d'", &[]).auth.admin_token.is_some());
}
