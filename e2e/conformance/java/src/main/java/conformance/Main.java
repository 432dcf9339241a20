package conformance;

import com.fasterxml.jackson.databind.ObjectMapper;
import io.dapr.workflows.Workflow;
import io.dapr.workflows.client.DaprWorkflowClient;
import io.dapr.workflows.client.WorkflowRuntimeStatus;
import io.dapr.workflows.client.WorkflowState;
import io.dapr.workflows.runtime.WorkflowRuntimeBuilder;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.Collections;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.TimeoutException;

/** Runs a worker, and makes one client call for each line of standard input: see ../README.md. */
public final class Main {
  record Request(String call, String id, String name, Object input) {}

  record State(String status, String output, String failure) {}

  public static void main(String[] arguments) throws IOException {
    WorkflowRuntimeBuilder builder = new WorkflowRuntimeBuilder();
    released(Workflows.ALL).forEach(
        (name, code) -> builder.registerWorkflow(name, (Workflow) () -> code, null, null));
    released(Activities.ALL).forEach(builder::registerActivity);
    builder.build().start(false);

    DaprWorkflowClient client = new DaprWorkflowClient();
    ObjectMapper json = new ObjectMapper();
    var lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = lines.readLine()) != null; ) {
      Map<String, Object> reply;
      try {
        reply = Collections.singletonMap("result", call(client, json.readValue(line, Request.class)));
      } catch (RuntimeException | TimeoutException error) {
        reply = Map.of("error", error.toString());
      }
      System.out.write(json.writeValueAsBytes(reply));
      System.out.println();
    }
    System.exit(0);
  }

  private static <T> Map<String, T> released(Map<String, T> all) {
    Map<String, T> kept = new HashMap<>(all);
    Release.WITHOUT.forEach(kept::remove);
    return kept;
  }

  private static Object call(DaprWorkflowClient client, Request request) throws TimeoutException {
    String id = request.id();
    switch (request.call()) {
      case "start" -> client.scheduleNewWorkflow(request.name(), request.input(), id);
      case "raise" -> client.raiseEvent(id, request.name(), request.input());
      case "suspend" -> client.suspendWorkflow(id, null);
      case "resume" -> client.resumeWorkflow(id, null);
      case "terminate" -> client.terminateWorkflow(id, request.input());
      case "purge" -> {
        return client.purgeWorkflow(id);
      }
      case "state" -> {
        return describe(client.getWorkflowState(id, true));
      }
      case "wait" -> {
        return describe(client.waitForWorkflowCompletion(id, Duration.ofMinutes(2), true));
      }
      default -> throw new IllegalArgumentException("There is no call named " + request.call());
    }
    return null;
  }

  private static State describe(WorkflowState state) {
    // For an unknown id, the SDK returns a state that has no name.
    if (state == null || state.getName().isEmpty()) {
      return null;
    }
    WorkflowRuntimeStatus status = state.getRuntimeStatus();
    boolean failed = status == WorkflowRuntimeStatus.FAILED;
    String failure = failed ? state.getFailureDetails().getErrorMessage() : null;
    return new State(status.name(), state.getSerializedOutput(), failure);
  }
}
