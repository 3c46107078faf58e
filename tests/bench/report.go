package main

import "fmt"

const rowFormat = "%-28s %-5s %9s  %-22s %9s %7s  %-12s %s\n"

func printHeading(s *suite) {
	fmt.Printf("\n%s: %s\nMedians of %d rounds. Above 1, Verbena is faster; the spread is from p10 to p90.\n\n", s.name, s.about, s.rounds)
	fmt.Printf(rowFormat, "work", "unit", "Verbena", "peer", "theirs", "ratio", "spread", "goal")
}

// printResults returns the number of goals that were missed.
func printResults(c *comparison, results []result) (missed int) {
	for i, r := range results {
		name, unit, ours := c.name, c.unit, digits(r.ours)
		if i > 0 {
			name, unit, ours = "", "", ""
		}
		ratio, verdict := median(r.ratios), ""
		if goal := c.peers[i].goal; goal > ratio {
			verdict = fmt.Sprintf("%.2f MISSED", goal)
			missed++
		} else if goal > 0 {
			verdict = fmt.Sprintf("%.2f met", goal)
		}
		fmt.Printf(rowFormat, name, unit, ours, c.peers[i].name, digits(r.theirs), fmt.Sprintf("%.2fx", ratio),
			fmt.Sprintf("%.2f-%.2f", quantile(r.ratios, 0.1), quantile(r.ratios, 0.9)), verdict)
	}
	return missed
}

// digits shows at least three.
func digits(figure float64) string {
	decimals := 0
	for limit := 100.0; figure < limit && decimals < 3; limit /= 10 {
		decimals++
	}
	return fmt.Sprintf("%.*f", decimals, figure)
}
