package oracle

import (
	"github.com/verbena-rdma/verbena/internal/testing/fakemlx5"
	"github.com/verbena-rdma/verbena/uverbs"
)

// Scenario is a device, its queues, and the length of a walk over them.
type Scenario struct {
	Name  string
	Shape fakemlx5.Shape
	// QPs are at most four: libmlx5 shares registers among any more.
	QPs      []QPSpec
	CQDepths [2]int
	Steps    int
	// Churn lets steps reset queue pairs, and replace them.
	Churn bool
	// WrapBits is 16 to begin with every work queue's counter just short of its
	// wrap, and 24 to begin so with the first CQ's as well.
	WrapBits int
}

var (
	everyTransport = []QPSpec{
		{Type: uverbs.RC, Sizes: Sizes{9, 12, 5, 3, 100}},
		{Type: uverbs.UC, Sizes: Sizes{5, 7, 2, 1, 40}, RecvCQ: 1, SignalAll: true},
		{Type: uverbs.UD, Sizes: Sizes{12, 5, 3, 2, 200}, SendCQ: 1},
		{Type: uverbs.RC, Sizes: Sizes{SendDepth: 16, SendSGEs: 1}, Shared: true},
	}
	allShared = []QPSpec{
		{Type: uverbs.RC, Sizes: Sizes{SendDepth: 4, SendSGEs: 20, MaxInline: 316}, Shared: true},
		{Type: uverbs.UD, Sizes: Sizes{SendDepth: 3, SendSGEs: 1}, Shared: true, RecvCQ: 1},
		{Type: uverbs.UC, Sizes: Sizes{SendDepth: 2, SendSGEs: 4}, Shared: true, SendCQ: 1},
	}
	extremes = []QPSpec{
		{Type: uverbs.RC, Sizes: Sizes{1, 1, 1, 1, 0}},
		{Type: uverbs.RC, Sizes: Sizes{3, 2, 20, 30, 316}, SendCQ: 1, RecvCQ: 1},
		{Type: uverbs.UD, Sizes: Sizes{1, 1, 28, 4, 444}},
	}
	deep = append([]QPSpec{{Type: uverbs.RC, Sizes: Sizes{32, 256, 2, 1, 64}}}, everyTransport[1:]...)
)

// Scenarios come to 2,100,000 steps.
var Scenarios = []Scenario{
	{Name: "transports", QPs: everyTransport, CQDepths: [2]int{31, 16}, Steps: 500_000, Churn: true},
	{Name: "shared", QPs: allShared, CQDepths: [2]int{15, 7}, Steps: 200_000, Churn: true},
	{Name: "extremes", QPs: extremes, CQDepths: [2]int{1, 4}, Steps: 100_000, Churn: true},
	{Name: "wrap16", QPs: everyTransport, CQDepths: [2]int{63, 31}, Steps: 500_000, WrapBits: 16},
	{Name: "wrap24", QPs: deep, CQDepths: [2]int{511, 31}, Steps: 200_000, WrapBits: 24},
	{Name: "no-write-combining", Shape: fakemlx5.Shape{NoWriteCombining: true}, QPs: everyTransport, CQDepths: [2]int{31, 16}, Steps: 100_000, Churn: true},
	{Name: "large-pages", Shape: fakemlx5.Shape{LargePages: true, FirstUAR: 0x80}, QPs: everyTransport, CQDepths: [2]int{31, 16}, Steps: 100_000, Churn: true},
	{Name: "cqe-version-0", Shape: fakemlx5.Shape{CQEVersion0: true}, QPs: everyTransport, CQDepths: [2]int{31, 16}, Steps: 150_000, Churn: true},
	{Name: "extras", Shape: fakemlx5.Shape{Extras: true}, QPs: everyTransport, CQDepths: [2]int{31, 16}, Steps: 100_000, Churn: true},
	{Name: "infiniband", Shape: fakemlx5.Shape{InfiniBand: true}, QPs: everyTransport, CQDepths: [2]int{31, 16}, Steps: 150_000, Churn: true},
}
