server:
  secret: a-secret-that-is-long-enough-for-the-keys
  store: { url: ["rediss://a:6379", "rediss://b:6379"], cluster: true, timeout: 500ms, on_failure: refuse }
  upstream_proxy: { url: "http://user:p%40ss@proxy.example:3128", except: ["*.corp.example", 10.0.0.0/8] }
providers: {}
