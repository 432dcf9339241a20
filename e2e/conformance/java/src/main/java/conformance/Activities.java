package conformance;

import static java.nio.file.StandardOpenOption.APPEND;
import static java.nio.file.StandardOpenOption.CREATE;

import io.dapr.workflows.WorkflowActivity;
import io.dapr.workflows.WorkflowActivityContext;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.atomic.AtomicInteger;

final class Activities {
  static final Map<String, WorkflowActivity> ALL = Map.of(
      "increment", Activities::increment,
      "audit", Activities::increment,
      "reserve", Activities::increment,
      "charge", Activities::increment,
      "slow", Activities::increment,
      "refuse", Activities::refuse,
      "flaky", Activities::flaky,
      "fill", ctx -> "x".repeat(ctx.getInput(int.class)),
      "repeat", ctx -> ctx.getInput(String.class));

  record Step(int start, String gate) {}

  private static final AtomicInteger attempts = new AtomicInteger();

  private static Object increment(WorkflowActivityContext ctx) {
    Step step = ctx.getInput(Step.class);
    if (step.gate() != null) {
      try {
        Files.writeString(Path.of(step.gate() + ".entered"), ".", CREATE, APPEND);
        while (!Files.exists(Path.of(step.gate()))) {
          Thread.sleep(50);
        }
        Files.writeString(Path.of(step.gate() + ".left"), ".", CREATE, APPEND);
      } catch (IOException | InterruptedException error) {
        throw new IllegalStateException(error);
      }
    }
    return step.start() + 1;
  }

  private static Object refuse(WorkflowActivityContext ctx) {
    throw new IllegalStateException("out of stock");
  }

  private static Object flaky(WorkflowActivityContext ctx) {
    int attempt = attempts.incrementAndGet();
    return attempt >= 3 ? attempt : refuse(ctx);
  }
}
