import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;
import java.nio.charset.StandardCharsets;
import java.util.Base64;

/** Prints the body at a URL as it comes, fetched by Java's own client. */
final class WithHttpClient {
    public static void main(String[] args) throws Exception {
        var request = HttpRequest.newBuilder(URI.create(args[0]));
        request.header("Authorization", "Bearer " + System.getenv("API_KEY"));
        var login = URI.create(System.getenv("HTTPS_PROXY")).getUserInfo();
        if (login != null) {
            var basic = Base64.getEncoder().encodeToString(login.getBytes(StandardCharsets.UTF_8));
            request.header("Proxy-Authorization", "Basic " + basic);
        }
        var reply = HttpClient.newHttpClient().send(request.build(), BodyHandlers.ofInputStream());
        reply.body().transferTo(System.out);
        System.exit(reply.statusCode() == 200 ? 0 : 1);
    }
}
