use super::*;

const KEYS: &[(&str, Access, Option<&str>)] = &[
    ("reader", Access::Read, None),
    ("writer", Access::Write, None),
    ("admin", Access::Admin, None),
    ("team", Access::Admin, Some("lake/team/")),
    ("owner", Access::Admin, Some("lake/")),
];

fn batch_delete(keys: &[&str]) -> String {
    let add = |all: xml::Element, key| all.with(xml::Element::new("Object").with_text("Key", key));
    keys.iter().fold(xml::Element::new("Delete"), add).to_document()
}

impl Rig {
    /// Whether the request got through, which a refused one must not have in any part.
    async fn allows(&self, head: Parts, body: &str) -> bool {
        let answer = self.ask(head, body).await;
        let has_arrived = !std::mem::take(&mut *self.store.0.lock()).is_empty();
        assert_eq!(has_arrived, answer.code() != "AccessDenied", "{}", answer.body);
        has_arrived
    }
}

#[tokio::test]
async fn each_level_allows_its_operations() {
    let rig = Rig::new(&config_with(None, KEYS)).await;
    for (text, lowest) in [
        ("GET /lake/k", 0),
        ("GET /lake?versions&unknown", 0),
        ("PUT /lake/k\nx-amz-acl: private", 1),
        ("POST /lake/k?uploads", 1),
        ("DELETE /lake/k?tagging", 1),
        ("PUT /lake/k\nx-amz-acl: public-read", 2),
        ("PUT /lake/k?x-amz-grant-read=anyone", 2),
        ("PUT /lake/k?acl", 2),
        ("PUT /lake/k?acl&x-amz-acl=", 2),
        ("DELETE /lake/k\nx-amz-bypass-governance-retention: true", 2),
        ("PUT /lake?policy", 2),
        ("DELETE /lake", 2),
    ] {
        assert!(!rig.allows(head(text), "").await, "{text}");
        for (level, id) in ["reader", "writer", "admin"].into_iter().enumerate() {
            assert_eq!(
                rig.allows(Signer::new(id).sign(text), "").await,
                level >= lowest,
                "{id}: {text}"
            );
        }
    }
    assert_eq!(
        rig.ask(Signer::new("other").sign("GET /lake/k"), "").await.code(),
        "InvalidAccessKeyId"
    );
}

#[tokio::test]
async fn paths_bound_every_name_in_a_request() {
    let (rig, team) = (Rig::new(&config_with(None, KEYS)).await, Signer::new("team"));
    for text in [
        "GET /lake/team/a..b//./c",
        "GET /team/a\nhost: lake.localhost",
        "GET /lake?location",
        "GET /lake?list-type=2&prefix=team/x",
        "PUT /lake/team/a\nx-amz-copy-source: lake/team/b",
    ] {
        assert!(rig.allows(team.sign(text), "").await, "{text}");
    }
    for text in [
        "GET /lake/teammate",
        "GET /vault/team/a",
        "GET /lake/team/a\nhost: vault.localhost",
        "GET /lake/team/%2E%2E/a",
        "GET /lake/team/..%5Ca",
        "GET /lake/team/a?unknown",
        "GET /vault?location",
        "GET /lake?prefix=team",
        "GET /lake?prefix=team/../",
        "GET /lake?versions",
        "GET /lake?uploads",
        "GET /lake?policy&prefix=team/",
        "DELETE /lake",
        "PUT /lake/team/a\nx-amz-copy-source: lake/team/../b",
        "PUT /lake/team/a?x-amz-copy-source=vault/team/b",
        "PUT /lake/team/a?uploadId=1&partNumber=1\nx-amz-copy-source: /lake/b",
    ] {
        assert!(!rig.allows(team.sign(text), "").await, "{text}");
    }
    assert!(rig.allows(Signer::new("owner").sign("PUT /lake?policy"), "").await);
    assert!(
        rig.allows(team.sign("POST /lake?delete"), &batch_delete(&["team/a", "team/b"]))
            .await
    );
    assert!(
        !rig.allows(team.sign("POST /lake?delete"), &batch_delete(&["team/a", "b"]))
            .await
    );
    let restore = |inside| format!("<RestoreRequest>{inside}</RestoreRequest>");
    assert!(
        rig.allows(team.sign("POST /lake/team/a?restore"), &restore("<Days>1</Days>"))
            .await
    );
    assert!(
        !rig.allows(team.sign("POST /lake/team/a?restore"), &restore("<OutputLocation/>"))
            .await
    );
    let buckets = rig.ask(team.sign("GET /?max-buckets=1"), "").await.body;
    assert!(rig.store.0.lock()[0].0.query.is_empty());
    assert!(
        buckets.contains("<Name>lake</Name>") && !buckets.contains("vault"),
        "{buckets}"
    );
}

#[tokio::test]
async fn the_store_is_told_the_source_that_was_authorised() {
    let rig = Rig::open().await;
    rig.ask(head("PUT /lake/a\nx-amz-copy-source: lake%2Fb+c#d"), "").await;
    assert_eq!(rig.store.0.lock()[0].0.headers["x-amz-copy-source"], "/lake/b+c%23d");
}

#[tokio::test]
async fn anonymous_reads_stand_beside_keyed_writes() {
    let rig = Rig::new(&config_with(Some(Access::Read), KEYS)).await;
    assert!(rig.allows(head("GET /lake/k"), "").await);
    assert!(!rig.allows(head("PUT /lake/k"), "").await);
    assert!(rig.allows(Signer::new("writer").sign("PUT /lake/k"), "").await);
    assert!(!rig.allows(head("GET /lake/k\norigin: https://page.example"), "").await);
    assert!(
        rig.allows(Signer::new("reader").sign("GET /lake/k\nhost: any.example"), "")
            .await
    );
    let forged = Signer {
        secret: "wrong",
        ..Signer::new("reader")
    }
    .sign("GET /lake/k");
    assert_eq!(rig.ask(forged, "").await.code(), "SignatureDoesNotMatch");
}

#[tokio::test]
async fn an_open_proxy_takes_any_signature_but_no_web_page() {
    let rig = Rig::open().await;
    assert!(
        rig.allows(head("DELETE /lake\nauthorization: AWS id:anything"), "")
            .await
    );
    assert!(!rig.allows(head("GET /lake/k\nhost: rebound.example"), "").await);
    let is_sandboxed = async |agent| {
        let answer = rig
            .ask(head(&format!("GET /lake/page.html\nuser-agent: {agent}")), "")
            .await;
        answer.head.contains("Content-Security-Policy: sandbox")
    };
    assert!(is_sandboxed("Mozilla/5.0").await && !is_sandboxed("Boto3").await);
}

#[tokio::test]
async fn a_presigned_url_can_bind_the_body() {
    let rig = Rig::new(&config_with(None, KEYS)).await;
    let of_a = "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb";
    let signer = Signer {
        payload: of_a,
        expires: Some(60),
        ..Signer::new("writer")
    };
    let url = signer.sign(&format!("PUT /lake/k?X-Amz-Content-Sha256={of_a}"));
    assert_eq!(rig.ask(url.clone(), "a").await.status, 200);
    assert_eq!(rig.ask(url, "b").await.code(), "XAmzContentSHA256Mismatch");
}
