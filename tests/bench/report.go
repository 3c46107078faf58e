package main

import (
	"fmt"
	"os"
	"regexp"
	"runtime"
)

const rowFormat = "%-28s %-5s %9s  %-22s %9s %7s  %-12s %-12s %s\n"

func printProcessor() {
	const path = "/proc/cpuinfo"
	text, _ := os.ReadFile(path) // it only names the machine
	field := func(name string) string {
		if found := regexp.MustCompile(`(?m)^` + name + `\s*: (.*)`).FindSubmatch(text); found != nil {
			return string(found[1])
		}
		return "unknown"
	}
	fmt.Printf("%d cores of %s, family %s, model %s; %s\n", runtime.NumCPU(), field("model name"), field("cpu family"), field("model"), runtime.Version())
	fmt.Println("Counts are instructions (instr), system calls (sys) and context switches (sw). A program's include its start.")
}

func printHeading(s *suite) {
	fmt.Printf("\n%s: %s\nMedians of %d rounds. Above 1, Verbena is faster; the spread is from p10 to p90.\n\n", s.name, s.about, s.rounds)
	fmt.Printf(rowFormat, "work", "unit", "Verbena", "peer", "theirs", "ratio", "spread", "goal", "counts for each: ours; theirs")
}

// printResults returns the number of goals that were missed.
func printResults(c *comparison, results []result, counts []string) (missed int) {
	for i, r := range results {
		name, unit, ours := c.name, c.unit, digits(r.ours)
		if i > 0 {
			name, unit, ours = "", "", ""
		}
		counted := ""
		if counts[0] != "" {
			counted = counts[0] + "; " + counts[i+1]
		}
		ratio, verdict := median(r.ratios), ""
		if goal := c.peers[i].goal; goal > ratio {
			verdict = fmt.Sprintf("%.2f MISSED", goal)
			missed++
		} else if goal > 0 {
			verdict = fmt.Sprintf("%.2f met", goal)
		}
		factor, spread := fmt.Sprintf("%.2fx", ratio), fmt.Sprintf("%.2f-%.2f", quantile(r.ratios, 0.1), quantile(r.ratios, 0.9))
		if r.ours == 0 { // a count of none has no ratio
			factor, spread = "", ""
		}
		fmt.Printf(rowFormat, name, unit, ours, c.peers[i].name, digits(r.theirs), factor, spread, verdict, counted)
	}
	return missed
}

// digits shows at least three.
func digits(figure float64) string {
	decimals := 0
	for limit := 100.0; figure != 0 && figure < limit && decimals < 3; limit /= 10 {
		decimals++
	}
	return fmt.Sprintf("%.*f", decimals, figure)
}
