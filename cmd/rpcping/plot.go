package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/verbena-rdma/verbena/cmd/rpcping/internal/load"
	"github.com/verbena-rdma/verbena/cmd/rpcping/internal/plot"
	"github.com/verbena-rdma/verbena/internal/cli"
)

// withPlot runs measure, and draws its results if --plot asks. A file that
// cannot be written fails before the run, and an old one survives a run with no results.
func withPlot(path string, pingers []*pinger, measure func() error) error {
	if path == "" {
		return measure()
	}
	cli.IgnoreBrokenPipes() // the plot is wanted even if the text is not
	_, missing := os.Lstat(path)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return fmt.Errorf("%w; give --plot a file that can be written", err)
	}
	failure := cmp.Or(file.Close(), measure())
	switch drawn := slices.DeleteFunc(slices.Clone(pingers), func(p *pinger) bool { return p.total.Calls == 0 }); {
	case len(drawn) > 0:
		err = os.WriteFile(path, draw(drawn).SVG(), 0o666)
	case missing != nil:
		err = os.Remove(path)
	}
	return errors.Join(failure, err)
}

// draw lays the lines of each transport over the axes of the first.
func draw(pingers []*pinger) *plot.Figure {
	first := pingers[0]
	figure := &plot.Figure{Title: first.describeCall(), Notes: []string{first.describeLoad()}}
	calls := first.total.Calls
	for _, p := range pingers {
		calls = min(calls, p.total.Calls)
	}
	for _, p := range pingers {
		figure.Notes = append(figure.Notes, p.describeRoute())
		charts := []plot.Chart{distributionChart(p.total, calls)}
		if p.several() {
			charts = sweepCharts(p.runs)
		}
		for i, chart := range charts {
			if p == first {
				figure.Charts = append(figure.Charts, chart)
				figure.Charts[i].Series = nil
			}
			for _, series := range chart.Series {
				if len(pingers) > 1 {
					series.Name = strings.TrimSpace(p.target.transport + " " + series.Name)
				}
				figure.Charts[i].Series = append(figure.Charts[i].Series, series)
			}
		}
	}
	if first.route.simulated {
		figure.Notes = append(figure.Notes, "simulated adapter: software cost only")
	}
	return figure
}

func spanLabel(microseconds float64) string {
	if microseconds == 0 {
		return "0"
	}
	return strings.NewReplacer(".00 ", " ", ".0 ", " ").Replace(micros(microseconds))
}

// distributionChart gives each further nine of the percentile the same width, as far as so many calls tell.
func distributionChart(r *load.Result, calls int64) plot.Chart {
	const pointsPerNine = 40
	nines := max(1, int(math.Ceil(math.Log10(float64(calls)))))
	percentile := func(nines float64) float64 { return 100 * (1 - math.Pow(10, -nines)) }
	chart := plot.Chart{
		XLabel: "percentile of " + counted(calls, "call"), YLabel: "Round trip", YFormat: spanLabel,
		XTicks: []plot.Tick{{At: 0, Label: "min"}, {At: math.Log10(2), Label: "50%"}}, Series: make([]plot.Series, 1),
	}
	for n := 1; n <= nines; n++ {
		label := strconv.FormatFloat(percentile(float64(n)), 'f', max(0, n-2), 64) + "%"
		chart.XTicks = append(chart.XTicks, plot.Tick{At: float64(n), Label: label})
	}
	for i := range nines*pointsPerNine + 1 {
		x := float64(i) / pointsPerNine
		chart.Series[0].Points = append(chart.Series[0].Points, plot.Point{X: x, Y: r.Percentile(percentile(x)).Seconds() * 1e6})
	}
	return chart
}

// sweepCharts spaces the sizes evenly, which suits both doubling and counting up.
func sweepCharts(runs []figures) []plot.Chart {
	const mostLabels = 9
	runs = slices.DeleteFunc(slices.Clone(runs), func(r figures) bool { return r.Calls == 0 })
	var ticks []plot.Tick
	p50, p99, bandwidth := plot.Series{Name: "p50"}, plot.Series{Name: "p99"}, plot.Series{}
	for i, r := range runs {
		x := float64(i)
		if (len(runs)-1-i)%((len(runs)+mostLabels-1)/mostLabels) == 0 {
			ticks = append(ticks, plot.Tick{At: x, Label: byteCount(r.Size)})
		} else if i == 0 {
			ticks = append(ticks, plot.Tick{})
		}
		p50.Points = append(p50.Points, plot.Point{X: x, Y: r.P50})
		p99.Points = append(p99.Points, plot.Point{X: x, Y: r.P99})
		bandwidth.Points = append(bandwidth.Points, plot.Point{X: x, Y: r.MBPerSecond})
	}
	const size = "data in each call"
	return []plot.Chart{
		{XLabel: size, YLabel: "Round trip", XTicks: ticks, YFormat: spanLabel, Series: []plot.Series{p50, p99}},
		{XLabel: size, YLabel: "Bandwidth, MB/s", XTicks: ticks, YFormat: roundLabel, Series: []plot.Series{bandwidth}},
	}
}

func roundLabel(v float64) string {
	if v >= 1000 {
		return figure(v)
	}
	return strconv.FormatFloat(v, 'g', 3, 64)
}
