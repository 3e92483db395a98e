import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses topics as hosted services do. The start of a topic's name says which service it is on. */
public class HostedPolicy implements CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        String limit = request.configs().get("max.message.bytes");
        if (request.topic().startsWith("capped") && limit != null && Long.parseLong(limit) > 8 << 20) {
            throw new PolicyViolationException("max.message.bytes may be at most 8388608");
        }
        if (request.topic().startsWith("fixed") && limit != null) {
            throw new PolicyViolationException("max.message.bytes cannot be set");
        }
        if (request.topic().startsWith("plain") && request.configs().containsKey("cleanup.policy")) {
            throw new PolicyViolationException("cleanup.policy cannot be set");
        }
    }

    public void configure(Map<String, ?> configs) {}

    public void close() {}
}
