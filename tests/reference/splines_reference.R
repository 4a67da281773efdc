# Writes splines_reference.json: fits to simulated data with R's splines, and predictions past the knots.
library(splines)
d <- read.csv("../cases/r47_spline_rise.csv")
d$floored <- pmax(d$x, 0)
at <- c(-6, -1, 0.3, 2, 5)
new <- data.frame(x = at, floored = pmax(at, 0))
terms <- c(
  "bs(x, df=6)" = "bs(x, df=6)",
  "bs(x, knots=[1, -1], degree=2)" = "bs(x, knots=c(1, -1), degree=2)",
  "bs(x, df=5, lower_bound=-1, upper_bound=1.5)" = "bs(x, df=5, Boundary.knots=c(-1, 1.5))",
  "bs(floored, df=7)" = "bs(floored, df=7)",
  "ns(x, 1)" = "ns(x, 1)",
  "ns(x, df=4)" = "ns(x, df=4)",
  "ns(x, knots=[0, 1])" = "ns(x, knots=c(0, 1))",
  "ns(x, df=3, lower_bound=-1, upper_bound=1.5)" = "ns(x, df=3, Boundary.knots=c(-1, 1.5))",
  "0 + ns(x, df=4, include_intercept=True)" = "0 + ns(x, df=4, intercept=TRUE)",
  "poly(x, 3)" = "poly(x, 3)"
)
numbers <- function(values) paste(sprintf("%.12g", na.omit(values)), collapse = ", ")
entries <- sapply(names(terms), function(name) {
  fit <- lm(as.formula(paste("y ~", terms[[name]])), d)
  sprintf(' "%s": {"params": [%s], "predictions": [%s]}', name, numbers(coef(fit)), numbers(predict(fit, new)))
})
writeLines(c("{", paste(entries, collapse = ",\n"), "}"), "splines_reference.json")
