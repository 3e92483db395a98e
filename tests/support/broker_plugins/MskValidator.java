import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.internals.secured.BasicOAuthBearerToken;

/** Takes a token of the form that MSK does: a signed URL, for one key and region. It checks no signature. */
public class MskValidator implements AuthenticateCallbackHandler {
    public void handle(Callback[] callbacks) {
        for (Callback callback : callbacks) {
            if (callback instanceof OAuthBearerValidatorCallback check) {
                String url = new String(Base64.getUrlDecoder().decode(check.tokenValue()));
                if (url.startsWith("https://kafka.eu-west-1.amazonaws.com/?Action=kafka-cluster%3AConnect")
                        && url.contains("X-Amz-Credential=TESTKEY") && url.contains("X-Amz-Signature=")) {
                    long now = System.currentTimeMillis();
                    check.token(new BasicOAuthBearerToken(check.tokenValue(), Set.of(), now + 900_000, "msk", now));
                } else {
                    check.error("invalid_token", null, null);
                }
            }
        }
    }

    public void configure(Map<String, ?> configs, String mechanism, List<AppConfigurationEntry> entries) {}

    public void close() {}
}
