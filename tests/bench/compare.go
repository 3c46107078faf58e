package main

import (
	"fmt"
	"slices"
)

// measurement does some work, and returns one figure for it.
type measurement func() (float64, error)

// comparison is one piece of work, done by Verbena and by its peers.
type comparison struct {
	name, unit string
	// rate says that a higher figure is better.
	rate bool
	// operations, if set, has the kernel's work counted. It is how many one figure takes, or
	// anything if the measurement tells that itself.
	operations float64
	ours       measurement
	peers      []peer
}

type peer struct {
	name    string
	measure measurement
	// goal is the least ratio that will do, or 0. Above 1, Verbena is faster.
	goal float64
}

// result compares Verbena with one peer. Each ratio is of two figures from the
// same round, so that slow changes of the machine's speed cancel out.
type result struct {
	ours, theirs float64
	ratios       []float64
}

func (c *comparison) contenders() []peer {
	return append([]peer{{name: "Verbena", measure: c.ours}}, c.peers...)
}

// once returns a figure of each contender.
func (c *comparison) once() (figures []float64, err error) {
	for _, p := range c.contenders() {
		figure, err := p.measure()
		if err != nil {
			return nil, fmt.Errorf("%s, %s: %w", c.name, p.name, err)
		}
		figures = append(figures, figure)
	}
	return figures, nil
}

// count describes each contender's work in terms that do not depend on the machine's speed.
func (c *comparison) count(instructions []float64) (counts []string, err error) {
	for i, p := range c.contenders() {
		var count string
		if instructions != nil {
			count = digits(instructions[i]) + " instr"
		} else if c.operations > 0 && err == nil {
			var kernel kernelCounts
			kernel, err = countKernel(p.measure, c.operations)
			count = kernel.String()
		}
		counts = append(counts, count)
	}
	return counts, err
}

func (c *comparison) measure(rounds int) ([]result, error) {
	contenders := c.contenders()
	figures := make([][]float64, len(contenders))
	for round := range rounds {
		for turn := range contenders {
			// Each round another goes first.
			i := (round + turn) % len(contenders)
			figure, err := contenders[i].measure()
			if err != nil {
				return nil, fmt.Errorf("%s, %s: %w", c.name, contenders[i].name, err)
			}
			figures[i] = append(figures[i], figure)
		}
	}
	results := make([]result, len(c.peers))
	for i, theirs := range figures[1:] {
		results[i] = result{ours: median(figures[0]), theirs: median(theirs)}
		for round, ours := range figures[0] {
			ratio := theirs[round] / ours
			if ours == theirs[round] { // counts may both be zero
				ratio = 1
			}
			if c.rate {
				ratio = 1 / ratio
			}
			results[i].ratios = append(results[i].ratios, ratio)
		}
	}
	return results, nil
}

func compareAll(compare func(comparison) error, all ...comparison) error {
	for _, c := range all {
		if err := compare(c); err != nil {
			return err
		}
	}
	return nil
}

func median(figures []float64) float64 { return quantile(figures, 0.5) }

func quantile(figures []float64, q float64) float64 {
	return slices.Sorted(slices.Values(figures))[int(q*float64(len(figures)-1)+0.5)]
}
