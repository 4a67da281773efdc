# Writes surveys_reference.json. It reads schools.csv, which is schools() of tests/test_surveys.py.
library(survey)
data <- read.csv("schools.csv")
data$gender <- factor(data$gender)

nested <- svydesign(~psu, strata = ~lea, weights = ~w, nest = TRUE, data = data)
finite <- svydesign(~psu, strata = ~lea, weights = ~w, fpc = ~n_schools, nest = TRUE, data = data)

numbers <- function(values) paste0("[", paste(sprintf("%.10g", values), collapse = ", "), "]")

case <- function(name, design, formula, family = gaussian(), rows = TRUE) {
  type <- if (design$has.strata) "JKn" else "JK1"
  replicates <- as.svrepdesign(design, type = type, mse = TRUE)
  fit <- svyglm(formula, design[rows, ], family = family, epsilon = 1e-13)
  jackknife <- do.call(svyglm, list(formula, replicates[rows, ], family = family, epsilon = 1e-13))
  sprintf(
    '  "%s": {\n    "params": %s,\n    "sandwich": %s,\n    "jackknife": %s,\n    "df": %d\n  }',
    name, numbers(coef(fit)), numbers(SE(fit)), numbers(SE(jackknife)), degf(design[rows, ])
  )
}

cases <- c(
  case("schools", nested, score ~ gcsescore + gender),
  case("schools, fpc", finite, score ~ gcsescore + gender),
  case("schools, subset", nested, score ~ age, rows = data$gcsescore > 7.3 & data$gender == "F"),
  case("schools, logit", finite, I(score >= 8) ~ gcsescore + age, quasibinomial()),
  case("no strata", svydesign(~school, weights = ~w, data = data), score ~ age, rows = data$gcsescore < 5),
  case("no clusters", svydesign(~1, strata = ~lea, weights = ~w, data = data), score ~ gcsescore, rows = data$age > 0)
)
writeLines(c("{", paste(cases, collapse = ",\n"), "}"), "surveys_reference.json")
