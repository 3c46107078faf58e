// Package plot draws line charts as SVG.
package plot

import (
	"bytes"
	"encoding/xml"
	"fmt"
	"math"
	"strings"
)

// Figure is a column of charts under one title.
type Figure struct {
	Title  string
	Notes  []string // lines under the title
	Charts []Chart
}

// Chart shows series over the same X axis.
type Chart struct {
	XLabel, YLabel string
	// XTicks are in rising order, and span the axis.
	XTicks []Tick
	// YFormat labels a value of the Y axis, which is logarithmic if the values
	// span more than a factor of 20, and else starts at zero.
	YFormat func(float64) string
	Series  []Series
}

// Tick is a labelled place on an axis.
type Tick struct {
	At    float64
	Label string
}

// Series is one line. Its name, if it has one, appears in the legend.
type Series struct {
	Name   string
	Points []Point
}

// Point is a place in a chart, in the units of its axes.
type Point struct{ X, Y float64 }

// The layout, in pixels.
const (
	width       = 860
	titleHeight = 44
	noteHeight  = 19
	chartHeight = 360
	left, right = 84, width - 40
	above       = 34 // a chart's frame, for the Y label and the legend
	frameHeight = 270
	legendStep  = 96
)

// colours stay apart for the colour-blind.
var colours = [...]string{"#0072b2", "#d55e00", "#009e73", "#cc79a7"}

// SVG returns the figure as a document.
func (f *Figure) SVG() []byte {
	var c canvas
	headHeight := titleHeight + noteHeight*len(f.Notes)
	height := headHeight + chartHeight*len(f.Charts)
	c.printf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="13" fill="#333">`, width, height)
	c.printf(`<rect width="100%%" height="100%%" fill="#fff"/>`)
	c.text(24, 30, `font-size="18" font-weight="bold"`, f.Title)
	for i, note := range f.Notes {
		c.text(24, float64(titleHeight+8+noteHeight*i), `fill="#666"`, note)
	}
	for i := range f.Charts {
		f.Charts[i].draw(&c, float64(headHeight+chartHeight*i+above))
	}
	c.printf(`</svg>`)
	return c.Bytes()
}

func (chart *Chart) draw(c *canvas, top float64) {
	bottom := top + frameHeight
	yTicks, scale := chart.yAxis()
	x := spread(chart.XTicks[0].At, chart.XTicks[len(chart.XTicks)-1].At, left, right)
	scaled := spread(scale(yTicks[0]), scale(yTicks[len(yTicks)-1]), bottom, top)
	y := func(value float64) float64 { return scaled(scale(value)) }

	for _, tick := range yTicks {
		c.gridLine(left, y(tick), right, y(tick))
		c.text(left-8, y(tick)+4, `text-anchor="end"`, chart.YFormat(tick))
	}
	for _, tick := range chart.XTicks {
		c.gridLine(x(tick.At), top, x(tick.At), bottom)
		c.text(x(tick.At), bottom+20, `text-anchor="middle"`, tick.Label)
	}
	c.text(24, top-14, `font-weight="bold"`, chart.YLabel)
	c.text((left+right)/2, bottom+42, `text-anchor="middle" fill="#666"`, chart.XLabel)
	for i, series := range chart.Series {
		colour := colours[i%len(colours)]
		var points strings.Builder
		for _, p := range series.Points {
			fmt.Fprintf(&points, "%.1f,%.1f ", x(p.X), y(p.Y))
			if len(series.Points) <= 2*len(chart.XTicks) {
				c.printf(`<circle cx="%.1f" cy="%.1f" r="3" fill="%s"/>`, x(p.X), y(p.Y), colour)
			}
		}
		c.printf(`<polyline points="%s" fill="none" stroke="%s" stroke-width="2" stroke-linejoin="round"/>`, &points, colour)
		if series.Name != "" {
			c.text(float64(right-legendStep*(len(chart.Series)-1-i)), top-14, `text-anchor="end" font-weight="bold" fill="`+colour+`"`, "— "+series.Name)
		}
	}
}

// yAxis returns round values that span the data, and the scale to place them on.
func (chart *Chart) yAxis() (ticks []float64, scale func(float64) float64) {
	low, high := math.Inf(1), 0.0
	for _, series := range chart.Series {
		for _, p := range series.Points {
			low, high = min(low, p.Y), max(high, p.Y)
		}
	}
	if low > 0 && high > 20*low {
		for power := math.Floor(math.Log10(low)); power <= math.Ceil(math.Log10(high)); power++ {
			ticks = append(ticks, math.Pow(10, power))
		}
		return ticks, math.Log10
	}
	step := roundUp(max(high, math.SmallestNonzeroFloat32) / 6)
	for i := range max(2, int(math.Ceil(high/step))+1) {
		ticks = append(ticks, float64(i)*step)
	}
	return ticks, func(value float64) float64 { return value }
}

// roundUp returns the next of 1, 2 and 5 times a power of ten.
func roundUp(value float64) float64 {
	power := math.Pow(10, math.Floor(math.Log10(value)))
	for _, factor := range []float64{1, 2, 5} {
		if factor*power >= value {
			return factor * power
		}
	}
	return 10 * power
}

// spread maps the values from low to high onto the pixels from first to last.
func spread(low, high, first, last float64) func(float64) float64 {
	if low == high {
		return func(float64) float64 { return (first + last) / 2 }
	}
	return func(value float64) float64 { return first + (value-low)/(high-low)*(last-first) }
}

type canvas struct{ bytes.Buffer }

func (c *canvas) printf(format string, args ...any) { fmt.Fprintf(&c.Buffer, format+"\n", args...) }

func (c *canvas) gridLine(x1, y1, x2, y2 float64) {
	c.printf(`<line x1="%.1f" y1="%.1f" x2="%.1f" y2="%.1f" stroke="#e2e2e2"/>`, x1, y1, x2, y2)
}

func (c *canvas) text(x, y float64, attributes, text string) {
	var escaped strings.Builder
	_ = xml.EscapeText(&escaped, []byte(text)) // a Builder does not fail
	c.printf(`<text x="%.1f" y="%.1f" %s>%s</text>`, x, y, attributes, &escaped)
}
